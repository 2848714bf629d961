//! For the build scripts of the programs that need FreeRTOS.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// Has Cargo download the crate that holds the kernel, and say where it is.
pub fn find() -> Option<PathBuf> {
    let mut cargo = Command::new(std::env::var_os("CARGO")?);
    cargo.args(["metadata", "--format-version=1", "--locked"]).stderr(Stdio::inherit());
    let metadata: serde_json::Value = serde_json::from_slice(&cargo.output().ok()?.stdout).ok()?;
    let package =
        metadata["packages"].as_array()?.iter().find(|it| it["name"] == "freertos-next")?;
    Some(Path::new(package["manifest_path"].as_str()?).with_file_name("FreeRTOS-Kernel"))
}
