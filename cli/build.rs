//! Builds the shared libraries that the command carries. Cargo installs only executables and has
//! no stable way to depend on a `cdylib`, so this runs a second Cargo in a directory of its own.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const PACKAGES: [&str; 3] = ["gilboa-plugin", "gilboa-sim-preload", "gilboa-watcher"];
const SOURCES: [&str; 10] = [
    "Cargo.toml",
    "doorbell",
    "ibverbs",
    "plugin",
    "provider/src",
    "sim/preload",
    "sim/wire",
    "uverbs-abi",
    "watcher",
    "wqe",
];

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("Cargo did not set {name}"))
}

fn main() {
    for source in SOURCES {
        println!("cargo::rerun-if-changed=../{source}");
    }
    let target = variable("TARGET");
    let directory = PathBuf::from(variable("OUT_DIR")).join("carried");
    let (profile, folder) =
        if variable("PROFILE") == "release" { ("carried", "carried") } else { ("dev", "debug") };

    let mut cargo = Command::new(variable("CARGO"));
    cargo
        .args(["build", "--profile", profile, "--target", &target, "--target-dir"])
        .arg(&directory);
    cargo.args(PACKAGES.iter().flat_map(|package| ["--package", package]));
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER");
    let status = cargo.status().expect("cannot start Cargo");
    assert!(status.success(), "the carried libraries did not build");
    println!("cargo::rustc-env=CARRIED={}", directory.join(target).join(folder).display());
}
