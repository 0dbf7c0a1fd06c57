//! The man pages and shell completions. Having a test here also makes `cargo test` build `gilboa`.

use std::fs;
use std::process::Command;

#[test]
fn every_command_has_a_page_and_completes() {
    let share = tempfile::tempdir().unwrap();
    let mut gilboa = Command::new(env!("CARGO_BIN_EXE_gilboa"));
    assert!(gilboa.arg("manual").arg(share.path()).status().unwrap().success());
    let read = |file: &str| fs::read_to_string(share.path().join(file)).expect(file);

    let complete = r#"source "$0"; COMP_WORDS=(gilboa ""); COMP_CWORD=1; _gilboa gilboa "" gilboa
        echo "${COMPREPLY[@]}""#;
    let script = share.path().join("bash-completion/completions/gilboa");
    let offered = Command::new("bash").args(["-c", complete]).arg(script).output().unwrap().stdout;
    let offered: Vec<_> = str::from_utf8(&offered).unwrap().split_whitespace().collect();
    assert!(!offered.contains(&"manual"), "{offered:?}");

    for command in "run env devices pingpong bench doctor lab install uninstall".split(' ') {
        assert!(offered.contains(&command), "{offered:?}");
        assert!(read("man/man1/gilboa.1").contains(&format!("gilboa\\-{command}(1)")));
        assert!(read(&format!("man/man1/gilboa-{command}.1")).contains(".SH SYNOPSIS"));
        assert!(read("zsh/vendor-completions/_gilboa").contains(&format!("'{command}:")));
        assert!(read("fish/vendor_completions.d/gilboa.fish").contains(&format!("\"{command}\"")));
    }
}
