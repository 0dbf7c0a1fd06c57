//! Compiles the C programs in `tests/programs`.

use std::process::Command;

use tempfile::{NamedTempFile, TempPath};

use crate::{checkout, finish};

/// Compiles one file with these further arguments. The result is removed when it is dropped.
#[track_caller]
pub fn compile(source: &str, arguments: &[&str]) -> TempPath {
    let output = NamedTempFile::new().expect("a temporary file").into_temp_path();
    let mut gcc = Command::new("gcc");
    gcc.args(["-O1", "-Wall", "-Wextra", "-Werror", "-o"]).arg(&output);
    finish(gcc.arg(checkout().join("tests/programs").join(source)).args(arguments)).succeeded();
    output
}
