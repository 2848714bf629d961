//! The build script of every board: links with the `memory.x` in the board's folder.

use std::env;
use std::path::PathBuf;

fn main() {
    let board = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").expect("Cargo sets it"));
    // A board has this folder only if QEMU's memory differs from the chip's.
    let emulator = board.join("emulator");
    let emulated = env::var_os("CARGO_FEATURE_EMULATED").is_some() && emulator.is_dir();
    let layout = if emulated { emulator } else { board };

    println!("cargo::rerun-if-changed={}", layout.join("memory.x").display());
    println!("cargo::rustc-link-search={}", layout.display());
    println!("cargo::rustc-link-arg=--nmagic");
    println!("cargo::rustc-link-arg=-Tlink.x");
    println!("cargo::rustc-link-arg=-Tdefmt.x");
}
