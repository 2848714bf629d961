//! Turns Cargo's static library into one that any kernel can link.
//!
//! Cargo's archive exports Rust's runtime: `memcpy`, the panic handler and hundreds of helpers, which
//! could clash with the kernel's. So it is linked into one object in which only the `fw_` functions
//! are global. Each function keeps its own section, for the kernel's `--gc-sections`.

use std::collections::BTreeSet;
use std::fs;
use std::io::Cursor;
use std::mem::offset_of;
use std::path::Path;

use anyhow::{Context, Result};
use ar_archive_writer::{
    ArchiveKind, DEFAULT_OBJECT_READER, NewArchiveMember, write_archive_to_stream,
};
use object::LittleEndian;
use object::elf::{EF_RISCV_FLOAT_ABI_DOUBLE, FileHeader64};

use super::{Abi, PACKAGE, Variant};
use crate::cross::{cross_cargo, frame_pointers, output_directory, rustc_flag};
use crate::process::{artifacts, capture};
use crate::setup::toolchain_program;

/// Sections that a kernel does not need. Older linkers reject the newer names in RISC-V's attributes.
const DROPPED: [&str; 5] = [".llvmbc", ".llvmcmd", ".comment", ".eh_frame", ".riscv.attributes"];

/// A kernel's script that names only `*(.bss)`, as many do, would put `.bss.NAME` after its `end`, in what it takes for free RAM.
const ONE_BSS: &str = "SECTIONS { .bss : { *(.bss .bss.*) } }";

/// `opt-level = "z"` inlines next to nothing. With a little more, the code is smaller and needs less stack.
const INLINING: &str = "-Cllvm-args=-inline-threshold=80";

/// Those `functions` of the library as one relocatable ELF file.
pub(super) fn object(abi: Abi, variant: Variant, functions: &BTreeSet<String>) -> Result<Vec<u8>> {
    // Cargo replaces its archive on each run, even one that compiles nothing. A starter's `make` is another process.
    fs::create_dir_all(output_directory())?;
    let turn = fs::File::create(output_directory().join("c-library.lock"))?;
    turn.lock()?;

    let mut build = cross_cargo("build", Path::new(PACKAGE), abi.target())?;
    let files = artifacts(match variant {
        Variant::Fast => build.arg("--release"),
        Variant::Small | Variant::Tiny => build
            .arg("--profile=small")
            .args((variant == Variant::Tiny).then_some("--features=no-caches"))
            .arg(rustc_flag(abi.target(), INLINING)),
        Variant::Debug => {
            build.args(["--profile=checked", "--features=debug"]).arg(frame_pointers(abi.target()))
        }
    })?;
    let mut paths = files.into_iter().map(|file| file.path);
    let built = paths.find(|path| path.extension().is_some_and(|kind| kind == "a"));
    let built = built.context("Cargo built no archive")?;
    let scratch = tempfile::tempdir()?;
    let path = scratch.path().join("framewright.o");
    let script = scratch.path().join("one-bss.ld");
    fs::write(&script, ONE_BSS)?;
    capture(
        toolchain_program("rust-lld")?
            .args(["-flavor", "gnu", "--relocatable", "--gc-sections", "--script"])
            .arg(script)
            .args(functions.iter().map(|function| format!("--undefined={function}")))
            .arg("-o")
            .args([&path, &built]),
    )?;
    capture(
        toolchain_program("rust-objcopy")?
            .args(["--wildcard", "--keep-global-symbol=fw_*", "--strip-debug"])
            .args(DROPPED.map(|section| format!("--remove-section={section}")))
            .arg(&path),
    )?;
    let mut bytes = fs::read(&path)?;
    if abi == Abi::RiscV64 {
        // The two conventions differ only in floating-point registers, which this code never touches,
        // but linkers refuse to mix their flags.
        bytes[offset_of!(FileHeader64<LittleEndian>, e_flags)] |= EF_RISCV_FLOAT_ABI_DOUBLE as u8;
    }
    Ok(bytes)
}

/// The bytes of `libframewright.a`.
pub(super) fn build(abi: Abi, variant: Variant, functions: &BTreeSet<String>) -> Result<Vec<u8>> {
    let member = NewArchiveMember::new(
        object(abi, variant, functions)?,
        &DEFAULT_OBJECT_READER,
        "framewright.o".into(),
    );
    let mut archive = Cursor::new(Vec::new());
    write_archive_to_stream(&mut archive, &[member], ArchiveKind::Gnu, false, false)?;
    Ok(archive.into_inner())
}
