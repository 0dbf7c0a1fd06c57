//! Finds or downloads a kernel with the cards' drivers, and keeps the parts that the guest needs.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::cache;
use super::debian::Archive;

/// The suite with Linux 6.1, the version whose checks the preloaded front end copies.
pub const SUITE: &str = "bookworm";

/// The modules that every guest loads.
pub const COMMON_MODULES: [&str; 4] = ["virtio_pci", "virtio_console", "9pnet_virtio", "9p"];
/// The driver of Tavor and Arbel.
pub const MTHCA: &str = "ib_mthca";
/// The driver of ConnectX.
pub const MLX4: &str = "mlx4_ib";

/// A folder with the file `image` and uncompressed modules, `NAME.ko`. A module that is built
/// into the image has no file.
pub struct Kernel(PathBuf);

impl Kernel {
    /// Takes a kernel of the host if one will do, and otherwise Debian's.
    pub fn obtain(cache: &Path) -> Result<Self> {
        for installed in Installed::all(Path::new("/")) {
            let name =
                format!("linux-{}-{}", installed.version, installed.image.metadata()?.mtime());
            if let Ok(folder) = cache::entry(cache, &name, |folder| installed.copy_to(folder)) {
                return Ok(Self(folder));
            }
        }
        let folder = cache::entry(cache, "linux", |folder| {
            eprintln!("gilboa: downloading Linux into {}, once", cache.display());
            let archive = Archive::open(folder, &[SUITE])?;
            let root = tempfile::tempdir_in(folder)?;
            archive.unpack(&archive.first_dependency("linux-image-amd64")?, root.path())?;
            Installed::all(root.path())
                .first()
                .context("the package has no kernel")?
                .copy_to(folder)
        });
        folder.map(Self).context(
            "--vm needs a readable /boot/vmlinuz-VERSION with the mlx4, mthca, virtio and 9p \
             modules: install one (Debian: linux-image-amd64). Downloading it failed",
        )
    }

    /// The file that QEMU boots.
    pub fn image(&self) -> PathBuf {
        self.0.join("image")
    }

    /// The names and contents of `wanted` and all that they need, in an order in which they load.
    pub fn modules(&self, wanted: &[&str]) -> Result<Vec<(String, Vec<u8>)>> {
        with_dependencies(wanted, |name| {
            let path = self.0.join(format!("{name}.ko"));
            Ok(path.exists().then(|| fs::read(path)).transpose()?)
        })
    }
}

/// A kernel as a package lays it out.
struct Installed {
    version: String,
    image: PathBuf,
    modules: PathBuf,
}

impl Installed {
    /// The kernels under `root` that this user can read, the latest installed first.
    fn all(root: &Path) -> Vec<Self> {
        let entries = fs::read_dir(root.join("boot")).into_iter().flatten().flatten();
        let mut kernels: Vec<_> = entries
            .filter_map(|entry| {
                let version = entry.file_name().to_str()?.strip_prefix("vmlinuz-")?.to_owned();
                let places =
                    ["lib/modules", "usr/lib/modules"].map(|at| root.join(at).join(&version));
                let modules = places.into_iter().find(|place| place.is_dir())?;
                File::open(entry.path()).ok()?;
                Some(Self { version, image: entry.path(), modules })
            })
            .collect();
        kernels.sort_by_key(|kernel| kernel.image.metadata().map_or(0, |status| -status.mtime()));
        kernels
    }

    fn copy_to(&self, folder: &Path) -> Result<()> {
        let mut files = HashMap::new();
        index_modules(&self.modules.join("kernel"), &mut files)?;
        let built_in = fs::read_to_string(self.modules.join("modules.builtin"))?;
        let wanted = [&COMMON_MODULES[..], &[MTHCA, MLX4]].concat();
        let modules = with_dependencies(&wanted, |name| match files.get(name) {
            Some(path) => read_module(path).map(Some),
            None => {
                let present = built_in
                    .lines()
                    .any(|path| module_name(Path::new(path)).as_deref() == Some(name));
                ensure!(present, "Linux {} has no module {name}", self.version);
                Ok(None)
            }
        })?;
        for (name, contents) in modules {
            fs::write(folder.join(format!("{name}.ko")), contents)?;
        }
        let image = fs::read(&self.image)?;
        Ok(fs::write(folder.join("image"), self.decompressed(&image).unwrap_or(image))?)
    }

    /// The ELF file inside a compressed image, if QEMU can boot that: under emulation, a kernel
    /// takes longer to decompress itself than to start.
    fn decompressed(&self, image: &[u8]) -> Option<Vec<u8>> {
        let config = self.image.with_file_name(format!("config-{}", self.version));
        fs::read_to_string(config).ok()?.lines().find(|&line| line == "CONFIG_PVH=y")?;
        let mut payload = File::open(&self.image).ok()?;
        payload.seek(SeekFrom::Start(find(image, b"\xfd7zXZ\0")? as u64)).ok()?;
        let mut xz = Command::new("xz");
        let output = xz.args(["-dc", "--single-stream"]).stdin(payload).output().ok()?;
        output.status.success().then_some(output.stdout)
    }
}

fn with_dependencies(
    wanted: &[&str],
    read: impl Fn(&str) -> Result<Option<Vec<u8>>>,
) -> Result<Vec<(String, Vec<u8>)>> {
    let mut loaded: Vec<(String, Vec<u8>)> = Vec::new();
    let mut pending: Vec<_> = wanted.iter().rev().map(|&name| (name.to_owned(), None)).collect();
    while let Some((name, contents)) = pending.pop() {
        if loaded.iter().any(|(other, _)| *other == name) {
            continue;
        }
        if let Some(contents) = contents {
            loaded.push((name, contents));
        } else if let Some(contents) = read(&name)? {
            let needed = dependencies(&contents);
            pending.push((name, Some(contents)));
            pending.extend(needed.into_iter().map(|name| (name, None)));
        }
    }
    Ok(loaded)
}

/// The names in the `depends=` string of a module's information section.
fn dependencies(module: &[u8]) -> Vec<String> {
    let mut strings = module.split(|&byte| byte == 0);
    let list = strings.find_map(|string| string.strip_prefix(b"depends=")).unwrap_or_default();
    let list = String::from_utf8_lossy(list).replace('-', "_");
    list.split(',').filter(|name| !name.is_empty()).map(str::to_owned).collect()
}

fn module_name(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_str()?.split_once(".ko")?.0.replace('-', "_"))
}

fn index_modules(folder: &Path, files: &mut HashMap<String, PathBuf>) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            index_modules(&entry.path(), files)?;
        } else if let Some(name) = module_name(&entry.path()) {
            files.insert(name, entry.path());
        }
    }
    Ok(())
}

fn read_module(path: &Path) -> Result<Vec<u8>> {
    let program = match path.extension().and_then(|extension| extension.to_str()) {
        Some("xz") => "xz",
        Some("zst") => "zstd",
        Some("gz") => "gzip",
        _ => return Ok(fs::read(path)?),
    };
    let output = Command::new(program).arg("-dc").arg(path).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} cannot decompress {}", path.display());
    Ok(output.stdout)
}

fn find(haystack: &[u8], needle: &[u8]) -> Option<usize> {
    haystack.windows(needle.len()).position(|window| window == needle)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lay_out(root: &Path, modules: &[(&str, &str)]) {
        let tree = root.join("usr/lib/modules/1.0");
        fs::create_dir_all(tree.join("kernel/drivers")).unwrap();
        fs::create_dir(root.join("boot")).unwrap();
        fs::write(root.join("boot/vmlinuz-1.0"), "image").unwrap();
        fs::write(
            tree.join("modules.builtin"),
            COMMON_MODULES.map(|name| format!("kernel/{name}.ko\n")).concat(),
        )
        .unwrap();
        for (name, needs) in modules {
            let contents = format!("ELF\0depends={needs}\0");
            fs::write(tree.join(format!("kernel/drivers/{name}.ko")), contents).unwrap();
        }
    }

    #[test]
    fn modules_load_once_and_after_what_they_need() {
        let [root, folder] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let modules = [
            (MTHCA, "ib-core"),
            (MLX4, "ib_uverbs,ib-core"),
            ("ib_uverbs", "ib-core"),
            ("ib-core", ""),
        ];
        lay_out(root.path(), &modules);
        Installed::all(root.path())[0].copy_to(folder.path()).unwrap();
        let loaded = Kernel(folder.path().to_owned()).modules(&["9p", MLX4]).unwrap();
        let names: Vec<_> = loaded.iter().map(|(name, _)| name).collect();
        assert_eq!(names, ["ib_core", "ib_uverbs", MLX4]);
    }

    #[test]
    fn a_kernel_without_a_driver_is_refused() {
        let [root, folder] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        lay_out(root.path(), &[(MLX4, "")]);
        let error = Installed::all(root.path())[0].copy_to(folder.path()).unwrap_err();
        assert_eq!(error.to_string(), "Linux 1.0 has no module ib_mthca");
    }
}
