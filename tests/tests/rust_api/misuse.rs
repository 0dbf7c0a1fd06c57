//! Each misuse is refused by the compiler, with the error that belongs to it, while the correct
//! line in its place compiles.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use gilboa_tests::finish;

const PRELUDE: &str = "
    #![forbid(unsafe_code)]
    #![allow(unused)]
    use gilboa::{*, transport::*};
    pub struct All {
        device: Device, cq: CompletionQueue, receiver: Receiver, memory: SharedMemory, remote: RemoteRegion,
        rc: Sender<Rc>, uc: Sender<Uc>, ud: Sender<Ud>, xrc: Sender<Xrc>, srq: SrqNumber, to: Destination,
        new_rc: Unconnected<Rc>, new_xrc: Unconnected<Xrc>, target: XrcTarget, peer: Endpoint<Rc>,
    }
";

/// What is wrong, the line that has it, the right line, and part of the compiler's message.
const CASES: &[[&str; 4]] = &[
    [
        "touching a sent buffer",
        "a.rc.post(Request::send(b)); b[0] = 1;",
        "b[0] = 1; a.rc.post(Request::send(b));",
        "E0382",
    ],
    ["freeing a posted buffer", "a.receiver.post(b); drop(b);", "a.receiver.post(b);", "E0382"],
    [
        "forgetting a posted buffer",
        "a.receiver.post(b); std::mem::forget(b);",
        "std::mem::forget(b);",
        "E0382",
    ],
    [
        "keeping a slice of a posted buffer",
        "let s = &b[..]; a.receiver.post(b); s.len();",
        "b.len(); a.receiver.post(b);",
        "E0505",
    ],
    [
        "reading into borrowed bytes",
        "a.rc.post(Request::read(&[0u8; 8], &a.remote));",
        "a.rc.post(Request::read(b, &a.remote));",
        "the card cannot write to",
    ],
    [
        "a slice of what a peer may write",
        "let s: &[u8] = &a.memory;",
        "a.memory.read(0, &mut [0]);",
        "E0308",
    ],
    [
        "a batch that escapes its doorbell",
        "let kept = a.rc.batch(|batch| batch);",
        "a.rc.batch(|batch| ());",
        "lifetime may not live long enough",
    ],
    [
        "an XRC send without an SRQ number",
        "a.xrc.post(Request::send(b));",
        "a.xrc.post_to(&a.srq, Request::send(b));",
        "needs a destination",
    ],
    [
        "an SRQ number on RC",
        "a.rc.post_to(&a.srq, Request::send(b));",
        "a.rc.post(Request::send(b));",
        "Rc: Addressed",
    ],
    [
        "an RC sender at an XRC target",
        "a.new_rc.connect(&a.target.endpoint());",
        "a.new_xrc.connect(&a.target.endpoint());",
        "E0308",
    ],
    [
        "an XRC target for an RC sender",
        "a.target.connect(&a.new_rc.endpoint());",
        "a.target.connect(&a.new_xrc.endpoint());",
        "E0308",
    ],
    [
        "receiving on an XRC sender",
        "a.device.queue_pair::<Xrc>(&mut a.cq, &Options::new());",
        "a.device.xrc_sender(&mut a.cq, &Options::new());",
        "an XRC sender receives nothing",
    ],
    [
        "a datagram without a destination",
        "a.ud.post(Request::send(b));",
        "a.ud.post_to(&a.to, Request::send(b));",
        "needs a destination",
    ],
    [
        "a write on UD",
        "a.ud.post_to(&a.to, Request::write(b, &a.remote));",
        "a.uc.post(Request::write(b, &a.remote));",
        "WriteOp",
    ],
    [
        "a read on UC",
        "a.uc.post(Request::read(b, &a.remote));",
        "a.rc.post(Request::read(b, &a.remote));",
        "has no such operation",
    ],
    [
        "an atomic on UC",
        "a.uc.post(Request::fetch_add(b, &a.remote, 1));",
        "a.rc.post(Request::fetch_add(b, &a.remote, 1));",
        "has no such operation",
    ],
    [
        "sending before connecting",
        "a.new_rc.post(Request::send(b));",
        "a.new_rc.connect(&a.peer).unwrap().post(Request::send(b));",
        "E0599",
    ],
    [
        "a wait with no end",
        "a.cq.wait();",
        "a.cq.wait(std::time::Duration::from_secs(1));",
        "E0061",
    ],
    [
        "an address of the host's width",
        "RemoteRegion::new(0usize, 8, 1);",
        "RemoteRegion::new(0u64, 8, 1);",
        "E0308",
    ],
    [
        "two posters on one queue",
        "let (x, y) = (&mut a.rc, &mut a.rc); x.post(Request::send(()));",
        "let x = &mut a.rc; x.post(Request::send(()));",
        "E0499",
    ],
    [
        "raw addresses without unsafe",
        "a.rc.post(Request::send(raw::List::new(&[])));",
        "a.rc.post(Request::send(()));",
        "E0133",
    ],
];

/// The newest build of the crate beside this test.
fn library() -> PathBuf {
    let entries =
        fs::read_dir(env::current_exe().unwrap().parent().unwrap()).unwrap().map(Result::unwrap);
    let ours = entries.filter(|entry| {
        entry
            .file_name()
            .to_str()
            .is_some_and(|name| name.starts_with("libgilboa-") && name.ends_with(".rlib"))
    });
    ours.max_by_key(|entry| entry.metadata().unwrap().modified().unwrap()).unwrap().path()
}

/// The compiler's complaints about these function bodies, if it has any.
fn complaints<'a>(bodies: impl Iterator<Item = &'a str>) -> Option<String> {
    let (directory, library) = (tempfile::tempdir().unwrap(), library());
    let function =
        |(index, body)| format!("pub fn case_{index}(mut a: All, mut b: Buffer) {{ {body} }}\n");
    fs::write(
        directory.path().join("case.rs"),
        PRELUDE.to_owned() + &bodies.enumerate().map(function).collect::<String>(),
    )
    .unwrap();
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.current_dir(&directory).args([
        "--edition=2024",
        "--crate-type=lib",
        "--emit=metadata",
        "case.rs",
    ]);
    rustc
        .arg("-L")
        .arg(library.parent().unwrap())
        .arg(format!("--extern=gilboa={}", library.display()));
    let finished = finish(&mut rustc);
    (!finished.status.success()).then_some(finished.stderr)
}

#[test]
fn misuse_does_not_compile() {
    assert_eq!(complaints(CASES.iter().map(|case| case[2])), None);
    for [what, wrong, _, expected] in CASES {
        let text = complaints([*wrong].into_iter()).unwrap_or_else(|| panic!("{what} compiles"));
        assert!(text.contains(expected), "{what}: no {expected:?} in\n{text}");
    }
}
