//! Builds the shared libraries that the command carries. Cargo installs only executables and has
//! no stable way to depend on a `cdylib`, so this runs a second Cargo in a directory of its own.

use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Each library's variant of `Library`, and its package.
const LIBRARIES: [(&str, &str); 3] = [
    ("Plugin", "gilboa-plugin"),
    ("Simulator", "gilboa-sim-preload"),
    ("Watcher", "gilboa-watcher"),
];
const I686: &str = "i686-unknown-linux-gnu";

/// A target, and the compiler that builds for it.
struct Toolchain {
    target: String,
    rustc: String,
    is_optimised: bool,
}

impl Toolchain {
    fn architecture(&self) -> &'static str {
        match self.target.split('-').next() {
            Some("x86_64") => "X86_64",
            Some("i586" | "i686") => "I686",
            Some("aarch64") => "Aarch64",
            _ => panic!("gilboa builds for x86_64, i686 and aarch64, not {}", self.target),
        }
    }

    /// Whether the target's standard library and C start-up files are installed.
    fn links_a_library(&self, scratch: &Path) -> bool {
        let source = scratch.join("probe.rs");
        fs::write(&source, "").expect("a writable OUT_DIR");
        let mut rustc = Command::new(&self.rustc);
        rustc.args(["--crate-type=cdylib", "--target", &self.target, "--out-dir"]);
        rustc.arg(scratch).arg(source).output().is_ok_and(|output| output.status.success())
    }

    /// Builds `packages`, and returns the folder that holds them.
    fn build(&self, packages: &[&str], out: &Path) -> PathBuf {
        let (profile, folder) =
            if self.is_optimised { ("carried", "carried") } else { ("dev", "debug") };
        // OUT_DIR moves whenever a dependency's features do, so build beside it where possible.
        let shared = out.ancestors().find(|path| path.join(".cargo-lock").exists()).unwrap_or(out);
        let shared = setting("GILBOA_CARRIED_DIR").map_or(shared.join("carried"), PathBuf::from);
        // Two compilers in one directory would rebuild each other's build scripts.
        let directory = shared.join(&self.target);

        let mut cargo = Command::new(variable("CARGO"));
        cargo.args(["build", "--profile", profile, "--target", &self.target]);
        cargo.args(packages.iter().flat_map(|package| ["--package", package]));
        cargo.env("CARGO_TARGET_DIR", &directory).env("CARGO_BUILD_BUILD_DIR", &directory);
        cargo.env("RUSTC", &self.rustc).env_remove("RUSTC_WORKSPACE_WRAPPER");
        if self.target != variable("TARGET") {
            cargo.env_remove("CARGO_ENCODED_RUSTFLAGS");
        }
        let status = cargo.status().expect("cannot start Cargo");
        assert!(status.success(), "the carried libraries did not build for {}", self.target);
        directory.join(&self.target).join(folder)
    }
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("Cargo did not set {name}"))
}

fn is_release() -> bool {
    variable("PROFILE") == "release"
}

fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The compiler for 32-bit programs' libraries, if there is one. One that was named must work.
fn i686_toolchain(out: &Path) -> Option<Toolchain> {
    let is_optimised = is_release() && setting("GILBOA_I686_UNOPTIMISED").is_none();
    let toolchain = |rustc| Toolchain { target: I686.into(), rustc, is_optimised };
    match setting("GILBOA_I686_RUSTC") {
        Some(rustc) if rustc == "none" => None,
        Some(rustc) => Some(toolchain(rustc)),
        None => {
            watch_installed_targets();
            Some(toolchain(variable("RUSTC"))).filter(|found| found.links_a_library(out))
        }
    }
}

/// Has Cargo run this script again after `rustup target add`.
fn watch_installed_targets() {
    let sysroot = Command::new(variable("RUSTC")).arg("--print=sysroot").output();
    let sysroot = sysroot.expect("cannot start rustc").stdout;
    let list = Path::new(String::from_utf8_lossy(&sysroot).trim()).join("lib/rustlib/components");
    if list.exists() {
        println!("cargo::rerun-if-changed={}", list.display());
    }
}

/// Has Cargo run this script again when a source of `library` changes.
fn watch_sources(library: &Path) {
    let rule = fs::read_to_string(library.with_extension("d")).expect("Cargo's dependency file");
    let sources = rule.split_once(": ").map_or("", |(_, sources)| sources.trim_end());
    for source in sources.replace("\\ ", "\0").split(' ') {
        println!("cargo::rerun-if-changed={}", source.replace('\0', " "));
    }
}

fn main() {
    println!("cargo::rerun-if-changed=../Cargo.toml");
    println!("cargo::rerun-if-changed=../Cargo.lock");
    let out = PathBuf::from(variable("OUT_DIR"));
    let mut toolchains = Vec::new();
    // Clippy links no executable, so it needs no libraries.
    if setting("CLIPPY_ARGS").is_none() {
        let (target, rustc) = (variable("TARGET"), variable("RUSTC"));
        toolchains.push(Toolchain { target, rustc, is_optimised: is_release() });
        if variable("CARGO_CFG_TARGET_ARCH") == "x86_64" {
            toolchains.extend(i686_toolchain(&out));
        }
    }

    let mut digest = DefaultHasher::new();
    let mut images = String::new();
    for toolchain in toolchains {
        let architecture = toolchain.architecture();
        // The simulator decodes x86 stores.
        let wanted = |library: &str| library != "Simulator" || architecture != "Aarch64";
        let (libraries, packages): (Vec<_>, Vec<_>) =
            LIBRARIES.into_iter().filter(|(library, _)| wanted(library)).unzip();
        let folder = toolchain.build(&packages, &out);
        for (library, package) in libraries.into_iter().zip(packages) {
            let built = folder.join(format!("lib{}.so", package.replace('-', "_")));
            watch_sources(&built);
            let bytes = fs::read(&built).expect("the library that was just built");
            bytes.hash(&mut digest);
            let copy = out.join(format!("{architecture}-{library}.so"));
            fs::write(&copy, bytes).expect("a writable OUT_DIR");
            writeln!(
                images,
                "Image {{ architecture: Architecture::{architecture}, \
                 library: Library::{library}, bytes: include_bytes!({copy:?}) }},"
            )
            .expect("room in a string");
        }
    }
    fs::write(out.join("images.rs"), format!("&[{images}]")).expect("a writable OUT_DIR");
    println!("cargo::rustc-env=CARRIED_DIGEST={:016x}", digest.finish());
}
