//! Has the C compiler check claims about the system's headers.

use std::fmt::Write;
use std::fs;
use std::process::Command;

use crate::finish;

/// Constant expressions in C that should all be true.
#[derive(Debug)]
pub struct Claims(String);

impl Claims {
    /// Starts with none, about `headers`.
    pub fn about(headers: &[&str]) -> Self {
        let all = ["stddef.h"].iter().chain(headers);
        Self(all.map(|header| format!("#include <{header}>\n")).collect())
    }

    /// Claims that `expression` equals `value`.
    pub fn equal(&mut self, expression: &str, value: impl std::fmt::Display) {
        let claim = format!("({expression}) == {value}");
        writeln!(self.0, "_Static_assert({claim}, \"{claim}\");").expect("a string grows");
    }

    /// Claims that `member` of the C type `owner` has this offset and size.
    pub fn member(&mut self, owner: &str, member: &str, offset: usize, size: usize) {
        self.equal(&format!("offsetof({owner}, {member})"), offset);
        self.equal(&format!("sizeof((({owner} *)0)->{member})"), size);
    }

    /// Compiles the claims for x86 with pointers of `bits`. The error lists the false ones.
    pub fn check(&self, bits: u32) -> Result<(), String> {
        let source = tempfile::Builder::new().suffix(".c").tempfile().expect("a temporary file");
        fs::write(&source, &self.0).expect("a writable file");
        let mut gcc = Command::new("gcc");
        gcc.args([&format!("-m{bits}"), "-fsyntax-only", "-fno-diagnostics-show-caret"]);
        let compiled = finish(gcc.arg(source.path()));
        if compiled.status.success() { Ok(()) } else { Err(compiled.stderr) }
    }
}
