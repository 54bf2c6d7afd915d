"""Box heads. Each module here is one method, and `model.box_head.name` picks it by file name."""
