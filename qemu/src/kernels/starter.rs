//! The starter kernel, copied out of the checkout and run as its README says.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::cross::{Build, output_directory, use_sysroot};
use crate::emulator::{self, End};
use crate::process::{capture, cargo, checkout, unpack_package};
use crate::setup::{Target, Tool};
use crate::suite::GuestTest;

const DIRECTORY: &str = "qemu/starter";
const IN_THE_CHECKOUT: &str = r#"path = "../..""#;

pub fn build() -> Build {
    Build::new(DIRECTORY, "starter", Target::X86_64)
}

/// Code to put in the place of the starter's `run`, and what the failure must then say.
type Fault = (&'static str, &'static str);

const RUN: &str = "run().unwrap();";
const FAULTS: &[Fault] = &[
    (
        "fn down(n: u64) -> u64 { core::hint::black_box([n; 30]); down(n + 1) + 1 } down(0);",
        "stack overflow in main 0",
    ),
    (
        "let runs = [MEMORY.frames().alloc().unwrap()];
         let page = SPACE.map_runs(&runs, framewright::vm::Access::ReadOnly).unwrap();
         unsafe { page.as_ptr().cast::<u8>().write_volatile(1) };",
        "page fault, code 0x3,",
    ),
    (
        "let mut page = SPACE.vmalloc(1).unwrap();
         page[0] = 0xc3;
         unsafe { core::mem::transmute::<_, fn()>(page.as_ptr())() };",
        "page fault, code 0x11,",
    ),
    (r#"unsafe { asm!("push 0", "push 0", "lidt [rsp]", "int3") };"#, "the machine was reset"),
];

pub fn tests() -> [GuestTest; 2] {
    let test = |name, tools, source: fn(&Path) -> Result<Source>, faults: &'static [Fault]| {
        GuestTest::new(name, &[Target::X86_64], tools, move || {
            let scratch = tempfile::tempdir()?;
            boot_a_copy(&scratch.path().join("my kernel"), &source(scratch.path())?, faults)
        })
    };
    [
        test(
            "x86_64/starter_boots_with_the_packaged_crate",
            &[Tool::QemuX86_64][..],
            packaged,
            FAULTS,
        ),
        test(
            "x86_64/starter_boots_with_a_git_url",
            &[Tool::QemuX86_64, Tool::Git],
            repository,
            &[],
        ),
    ]
}

/// A folder that has the starter, and the key of its dependency on framewright.
type Source = (PathBuf, String);

/// All from the unpacked package.
fn packaged(scratch: &Path) -> Result<Source> {
    let package = unpack_package(scratch)?;
    let starter = package.join("templates/starter");
    ensure!(package.join("templates/recipes/uefi.rs").is_file(), "the package lacks the recipes");
    fs::rename(starter.join("starter.toml"), starter.join("Cargo.toml"))?;
    Ok((starter, format!("path = {}", json!(package))))
}

/// Commits the checkout as it stands to a new repository, for a dependency on that.
///
/// Cargo keeps a clone of each URL and a copy of each commit. So the place is fixed, and the same
/// files give the same commit.
fn repository(_: &Path) -> Result<Source> {
    let repository = output_directory().join("starter.git");
    if repository.exists() {
        fs::remove_dir_all(&repository)?;
    }
    fs::create_dir_all(&repository)?;
    let git = |arguments: &[&str]| {
        let mut git = Tool::Git.command();
        git.current_dir(checkout()).env("GIT_DIR", &repository).env("GIT_WORK_TREE", checkout());
        // The user's hooks and signing are for the user's commits, as is the index of a running hook.
        git.env("GIT_CONFIG_GLOBAL", "/dev/null").env_remove("GIT_INDEX_FILE");
        for role in ["AUTHOR", "COMMITTER"] {
            let fields = [("NAME", "test"), ("EMAIL", "test@invalid"), ("DATE", "@0 +0000")];
            git.envs(fields.map(|(field, value)| (format!("GIT_{role}_{field}"), value)));
        }
        capture(git.args(arguments))
    };
    git(&["init"])?;
    git(&["add", "--all"])?;
    git(&["commit", "--message=Snapshot"])?;
    let escape = |byte: u8| match byte {
        b'/' | b'.' | b'-' | b'_' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    let path: String =
        repository.as_os_str().as_encoded_bytes().iter().copied().map(escape).collect();
    Ok((checkout().join(DIRECTORY), format!(r#"git = "file://{path}""#)))
}

pub fn copy_sources(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        if !entry.file_type()?.is_dir() {
            fs::copy(entry.path(), to.join(entry.file_name()))?;
        } else if !["target", "build", "framewright"].iter().any(|it| entry.file_name() == *it) {
            copy_sources(&entry.path(), &to.join(entry.file_name()))?;
        }
    }
    Ok(())
}

fn boot_a_copy(copy: &Path, (starter, source): &Source, faults: &[Fault]) -> Result<()> {
    copy_sources(starter, copy)?;
    let manifest = fs::read_to_string(copy.join("Cargo.toml"))?;
    ensure!(manifest.contains(IN_THE_CHECKOUT), "the manifest lacks `{IN_THE_CHECKOUT}`");
    fs::write(copy.join("Cargo.toml"), manifest.replace(IN_THE_CHECKOUT, source))?;

    let command = |subcommand| -> Result<Command> {
        let mut command = cargo(copy);
        // Only a debugger would read the debug information, which slows each build.
        command.env("CARGO_PROFILE_DEV_DEBUG", "false");
        use_sysroot(command.args([subcommand, "--target-dir=target"]), Target::X86_64)?;
        Ok(command)
    };
    let ends_with = |status, texts: &[&str]| {
        capture(&mut command("build")?)?;
        let run = emulator::run(&mut command("run")?, Duration::from_secs(60), io::sink())?;
        let log = String::from_utf8_lossy(&run.output);
        ensure!(
            run.end == End::Exited(status) && texts.iter().all(|text| log.contains(text)),
            "the starter should print {texts:?} and exit with {status} ({:?}). Serial log:\n{log}{}",
            run.end,
            run.errors
        );
        Ok(())
    };
    ends_with(
        0,
        &[
            "squares: 333338333350000",
            "two CPUs add 45150 and 45150",
            "process 1 exits with 42",
            "process 2 exits with 40",
            "\ntask  ",
        ],
    )?;

    let main = fs::read_to_string(copy.join("src/main.rs"))?;
    faults.iter().try_for_each(|(code, report)| {
        fs::write(copy.join("src/main.rs"), main.replace(RUN, code))?;
        ends_with(3, &[report])
    })
}
