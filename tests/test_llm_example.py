"""The language model example runs, and PEFT computes the same with the adapter that it writes."""

import json
import re

import jax
import llm
import numpy as np
import pytest
import trips

import unifreeze


def test_the_held_out_trips_share_no_name_city_or_wording_with_the_others():
    def ingredients(examples):
        found = set()
        for prompt, answer in examples:
            trip = json.loads(answer)
            own = [trip["who"], trip["city"]]
            found |= {*own, re.sub("|".join(own + trips.DAYS), "", prompt)}
        return found

    assert not ingredients(trips.TRAINING) & ingredients(trips.HELD_OUT)


@pytest.mark.pretrained
def test_the_tokenizer_that_comes_without_transformers_marks_the_answers():
    tokenizer = llm.Tokenizer.from_file(llm.hf_hub_download(llm.MODEL, "tokenizer.json"))
    examples = trips.HELD_OUT[:16]
    for tokens, is_answer, (_, answer) in zip(
        *llm.encode(tokenizer, examples), examples, strict=True
    ):
        assert tokenizer.decode(tokens[is_answer].tolist()) == answer


@pytest.mark.pretrained
@pytest.mark.torch
def test_peft_gets_the_same_logits_from_the_adapter(tmp_path, capsys):
    peft, twins = pytest.importorskip("peft"), pytest.importorskip("pytorch.twins")
    halves = llm.main(["--steps", "3", "--out", str(tmp_path)])
    before, after = map(float, re.findall(r"held-out loss (\S+)", capsys.readouterr().out))
    assert after < before - 0.1

    ours = np.asarray(jax.jit(unifreeze.on_parts(llm.logits))(*halves, twins.TOKENS))
    base = twins.load(twins.download(llm.MODEL))
    assert np.abs(ours - twins.logits_of(base)).max() > 0.1
    twins.assert_close(ours, twins.logits_of(peft.PeftModel.from_pretrained(base, tmp_path)), 1e-3)
