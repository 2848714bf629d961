//! Puts the linker script, with this machine's load address, where the kernels' links find it.

use std::path::PathBuf;
use std::{env, fs};

fn main() {
    let base: u64 = match env::var("CARGO_CFG_TARGET_ARCH").unwrap().as_str() {
        // QEMU puts the device tree at the start of RAM if the kernel leaves room.
        "aarch64" => 0x4020_0000,
        // OpenSBI has the first 2 MiB.
        "riscv64" => 0x8020_0000,
        _ => 0x10_0000,
    };
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    let script = format!("BASE = {base:#x};\n{}", include_str!("layout.ld"));
    fs::write(out.join("kernel.ld"), script).unwrap();
    println!("cargo::rustc-link-search={}", out.display());
    println!("cargo::rerun-if-changed=layout.ld");
}
