"""Reading a `config.json`, so that no key goes unnoticed."""
