//! The two lines that `install` adds to a configuration file.
//!
//! They end in a newline only if the file did, so removing them needs no memory of the original.

use super::LIBRARY_DIRECTORY;
use crate::driver_config;

const COMMENT: &str = "# The last line loads first. `gilboa uninstall` removes these two.";

fn directive() -> String {
    format!("driver {LIBRARY_DIRECTORY}/$PLATFORM/libgilboa")
}

/// `text` with the entry at its end, and nowhere else.
pub fn added_to(text: &[u8]) -> Vec<u8> {
    let mut text = removed_from(text);
    let entry = match text.last() {
        None | Some(b'\n') => format!("{COMMENT}\n{}\n", directive()),
        Some(_) => format!("\n{COMMENT}\n{}", directive()),
    };
    text.extend(entry.bytes());
    text
}

/// `text` without the entry, wherever later edits have left it.
pub fn removed_from(text: &[u8]) -> Vec<u8> {
    let directive = directive();
    let mut kept = Vec::new();
    for (line, _) in driver_config::lines(text) {
        if ![COMMENT.as_bytes(), directive.as_bytes()].contains(&line.trim_ascii()) {
            kept.extend(line);
        } else if !line.ends_with(b"\n") {
            kept.pop();
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removing_undoes_adding() {
        let texts: [&[u8]; 7] =
            [b"", b"\n", b"driver mlx4", b"driver mlx4\n", b"a\r\n\r\n", b"a\r", b"\xff\xfe\0"];
        for text in texts {
            let added = added_to(text);
            assert!(added.trim_ascii_end().ends_with(format!("\n{}", directive()).as_bytes()));
            assert_eq!(added_to(&added), added);
            assert_eq!(removed_from(&added), text);
        }
    }

    #[test]
    fn later_edits_are_kept() {
        let added = String::from_utf8(added_to(b"driver mlx4\n")).unwrap();
        let edited = (added + "driver mthca\n").replace('\n', "\r\n");
        assert_eq!(removed_from(edited.as_bytes()), b"driver mlx4\r\ndriver mthca\r\n");
    }
}
