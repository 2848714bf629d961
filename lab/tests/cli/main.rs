//! The lab as its users run it.
#![cfg(feature = "tools")]

mod bench;
mod dump;
mod fit;
mod map;
mod printouts;
mod readers;
mod replay;

use std::io::Write;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::NamedTempFile;

/// `FILE` in `command` stands for a file with these contents.
fn run(command: &str, contents: impl AsRef<[u8]>) -> Output {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(contents.as_ref()).unwrap();
    let path = file.path().to_str().unwrap();
    Command::new(env!("CARGO_BIN_EXE_framewright-lab"))
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(command.split(' ').map(|word| if word == "FILE" { path } else { word }))
        .output()
        .unwrap()
}

#[track_caller]
fn stdout(command: &str, contents: impl AsRef<[u8]>) -> String {
    let output = run(command, contents);
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn json(command: &str, contents: impl AsRef<[u8]>) -> Value {
    serde_json::from_str(&stdout(&format!("{command} --json"), contents)).unwrap()
}

#[track_caller]
fn assert_refused(command: &str, contents: impl AsRef<[u8]>, cause: &str) {
    let output = run(command, contents);
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{command}: {message}");
    assert!(message.contains(cause) && output.stdout.is_empty(), "{command}: {message}");
}
