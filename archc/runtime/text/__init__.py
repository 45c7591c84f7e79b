"""Text in and out: the tokenizer, chat templates, and the parts of a reply."""
