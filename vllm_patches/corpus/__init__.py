"""A corpus: users' files of documents, and making a server hold them."""
