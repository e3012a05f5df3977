"""The spec language: rules as frozen values, their parser and printer. It knows no model."""
