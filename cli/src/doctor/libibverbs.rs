//! The system's libibverbs, and where it looks for providers.
//!
//! Its search paths and private ABI number are compiled in. They are read from the file's strings,
//! which runs none of its code and works on another system's image.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::{entries, read};
use crate::driver_config;
use crate::libraries::Architecture;
use crate::system_root::Root;

pub struct Libibverbs<'a> {
    root: &'a Root,
    /// The loader's search path.
    search_path: Vec<PathBuf>,
    provider_directory: Option<PathBuf>,
    /// Its real file, whose name tells the release.
    pub path: PathBuf,
    pub private_abi: Option<u32>,
    pub config_directory: PathBuf,
}

impl<'a> Libibverbs<'a> {
    pub fn find(root: &'a Root) -> Option<Self> {
        let search_path = search_path(root);
        let mut candidates = search_path.iter().map(|at| root.locate(at.join("libibverbs.so.1")));
        let located = candidates.find(|path| is_native(path))?;
        let image = fs::read(&located).ok()?;
        let strings = || image.split(|&byte| byte == 0).filter_map(|run| str::from_utf8(run).ok());

        // Such as "/usr/lib64/libibverbs/lib%s-rdmav34.so".
        let patterns = || strings().filter_map(|text| text.split_once("lib%s-rdmav"));
        let private_abi = patterns().find_map(|(_, end)| end.strip_suffix(".so")?.parse().ok());
        let provider_directory = patterns().map(|(start, _)| start).find(|at| at.starts_with('/'));
        let config = strings().find(|at| at.starts_with('/') && at.ends_with("/libibverbs.d"));
        Some(Self {
            root,
            search_path,
            provider_directory: provider_directory.map(PathBuf::from),
            path: root.name_of(&located),
            private_abi,
            config_directory: config.unwrap_or(driver_config::DIRECTORY).into(),
        })
    }

    /// The file that it opens first for `driver`, or the only one if `driver` is a path.
    pub fn file_name_for(&self, driver: &OsStr) -> PathBuf {
        let driver = driver.to_string_lossy().replace("$PLATFORM", Architecture::NATIVE.name());
        let prefix = if driver.starts_with('/') { "" } else { "lib" };
        format!("{prefix}{driver}-rdmav{}.so", self.private_abi.unwrap_or_default()).into()
    }

    /// The file that it would load for `driver`, as seen from here.
    pub fn locate(&self, driver: &OsStr) -> Option<PathBuf> {
        let file = self.file_name_for(driver);
        let directories = self.provider_directory.iter().chain(&self.search_path);
        directories.map(|at| self.root.locate(at.join(&file))).find(|path| is_native(path))
    }
}

fn is_native(library: &Path) -> bool {
    Architecture::of_file(library) == Some(Architecture::NATIVE)
}

fn search_path(root: &Root) -> Vec<PathBuf> {
    let variable = env::var_os("LD_LIBRARY_PATH").filter(|_| root.is_live()).unwrap_or_default();
    let mut path: Vec<_> = env::split_paths(&variable).filter(|at| at.is_absolute()).collect();
    let fragments = entries(root.locate("/etc/ld.so.conf.d"));
    let fragments = fragments.iter().filter(|file| file.extension() == Some("conf".as_ref()));
    for file in fragments.map(|file| root.name_of(file)).chain(["/etc/ld.so.conf".into()]) {
        let text = read(root.locate(file));
        path.extend(text.lines().map(str::trim).filter(|at| at.starts_with('/')).map(Into::into));
    }
    path.extend(["/lib64", "/usr/lib64", "/lib", "/usr/lib"].map(Into::into));
    path
}
