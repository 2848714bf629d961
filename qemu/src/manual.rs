//! The manual's examples that rustdoc ignores, since the host cannot compile them. Each is built as a reader would, from
//! the page's own text, in an empty folder.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::cross::cross_cargo;
use crate::emulator::{self, End};
use crate::process::{capture, checkout, program};
use crate::setup::{Target, Tool};
use crate::suite::GuestTest;

const IGNORED: &str = "rust,ignore";
const EMBASSY: &str = "firmware.md";
/// The other pages that have such an example. Each is a module of a kernel.
const MODULES: [(&str, Target); 2] =
    [("migration.md", Target::RiscV64), ("porting.md", Target::AArch64)];
const PACKAGE: &str = "[workspace]\n[package]\nname = \"example\"\nedition = \"2024\"\n";

/// The one block of `page` whose fence and first lines begin with `start`.
fn block(page: &str, start: &str) -> Result<String> {
    let text = fs::read_to_string(checkout().join("docs").join(page))?;
    let blocks: Vec<_> =
        text.split("```").skip(1).step_by(2).filter(|it| it.starts_with(start)).collect();
    ensure!(blocks.len() == 1, "{page} has {} blocks that begin with {start:?}", blocks.len());
    Ok(blocks[0].split_once('\n').context("the block is empty")?.1.into())
}

/// A package with this checkout in place of the published crate, and the versions that `lock` has.
fn write_package(
    folder: &Path,
    dependencies: &str,
    lock: &str,
    files: &[(&str, String)],
) -> Result<()> {
    let patch = format!("[patch.crates-io]\nframewright.path = {}", serde_json::json!(checkout()));
    fs::write(folder.join("Cargo.toml"), format!("{PACKAGE}{dependencies}\n{patch}\n"))?;
    fs::copy(checkout().join(lock), folder.join("Cargo.lock"))?;
    ["src", ".cargo"].into_iter().try_for_each(|name| fs::create_dir(folder.join(name)))?;
    Ok(files.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))?)
}

fn check_module(page: &str, target: Target) -> Result<()> {
    let (folder, source) = (tempfile::tempdir()?, format!("#![no_std]\n{}", block(page, IGNORED)?));
    write_package(
        folder.path(),
        "[dependencies]\nframewright = \"0.1\"",
        "Cargo.lock",
        &[("src/lib.rs", source)],
    )?;
    capture(&mut cross_cargo("check", folder.path(), target)?).map(drop)
}

fn boot_embassy() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let files = [
        (".cargo/config.toml", block(EMBASSY, "toml\n# .cargo/config.toml")?),
        ("memory.x", block(EMBASSY, "text\n/* memory.x */")?),
        ("src/main.rs", block(EMBASSY, IGNORED)?),
    ];
    write_package(
        folder.path(),
        &block(EMBASSY, "toml\n# Cargo.toml")?,
        "boards/Cargo.lock",
        &files,
    )?;
    let image = program(
        cross_cargo("build", folder.path(), Target::CortexM0)?.arg("--release"),
        "example",
    )?;
    let mut qemu = emulator::qemu(Tool::QemuArm);
    qemu.args(["-machine", "microbit", "-semihosting", "-kernel"]).arg(image);
    let run = emulator::run(&mut qemu, Duration::from_secs(30), std::io::sink())?;
    let text = String::from_utf8_lossy(&run.output);
    ensure!(
        run.end == End::Exited(0) && text.contains("hello from task 1"),
        "{text}{}",
        run.errors
    );
    Ok(())
}

pub fn tests() -> Vec<GuestTest> {
    let modules = MODULES.map(|(page, target)| {
        GuestTest::new(format!("manual/{page}"), &[target], &[], move || check_module(page, target))
    });
    let embassy = GuestTest::new(
        format!("manual/{EMBASSY}"),
        &[Target::CortexM0],
        &[Tool::QemuArm],
        boot_embassy,
    );
    modules.into_iter().chain([embassy]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rust_example_is_compiled_here_or_by_rustdoc() {
        let rustdoc = fs::read_to_string(checkout().join("src/lib.rs")).unwrap();
        let pages =
            fs::read_dir(checkout().join("docs")).unwrap().map(|entry| entry.unwrap().path());
        for page in pages.chain([checkout().join("README.md")]) {
            let (name, text) =
                (page.file_name().unwrap().to_str().unwrap(), fs::read_to_string(&page).unwrap());
            let ignored = text.matches(IGNORED).count();
            assert_eq!(
                ignored,
                usize::from(name == EMBASSY || MODULES.iter().any(|it| it.0 == name)),
                "{name}"
            );
            assert!(text.matches("```rust").count() == ignored || rustdoc.contains(name), "{name}");
        }
    }
}
