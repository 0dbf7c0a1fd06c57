//! Layouts of the Linux uverbs commands and replies.
