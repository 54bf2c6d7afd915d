"""Published DETRs in the Hugging Face layout, read without transformers."""
