//! Boots the test kernel in `qemu/c-kernel`, and a copy of the starter in `c/starter`.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Result, ensure};

use super::{Abi, archive, declared, inspect};
use crate::emulator::{self, End, Transcript};
use crate::kernels::guest::{Guest, MIB, Platform};
use crate::kernels::verdict;
use crate::process::{capture, checkout, unpack_package};
use crate::setup::{self, Target, Tool};
use crate::sites;
use crate::suite::GuestTest;

const STARTER: &str = "c/starter";
const TEST_KERNEL: &str = "qemu/c-kernel";
const RAM: u64 = 64 * MIB;

/// Who keeps the page tables of the kernel's space.
#[derive(Clone, Copy, PartialEq)]
enum Tables {
    Own,
    ReadyMade,
}

pub fn tests() -> Vec<GuestTest> {
    const EVERY_FUNCTION: &str = "c_kernel_uses_every_function_on_two_cpus";
    let machines = [
        (Platform::X86_64, Abi::X86_64),
        (Platform::AArch64, Abi::AArch64),
        (Platform::RiscV64, Abi::RiscV64),
    ];
    let boots = machines
        .into_iter()
        .flat_map(|it| [(it, EVERY_FUNCTION, Tables::Own), (it, "c_process", Tables::ReadyMade)]);
    let boots = boots.chain([((Platform::RiscV64, Abi::RiscV64Lp64), EVERY_FUNCTION, Tables::Own)]);
    let boots = boots.map(|((platform, abi), name, tables)| {
        let suffix = if abi == Abi::RiscV64Lp64 { "_with_soft_float" } else { "" };
        let (name, tools) = (
            format!("{}/{name}{suffix}", platform.name()),
            [platform.tools(), &[Tool::Clang, Tool::Lld]].concat(),
        );
        GuestTest::new(name, &[abi.target()], &tools, move || boot(platform, abi, tables))
    });
    let tools = [Tool::QemuX86_64, Tool::Make, Tool::Clang, Tool::Lld];
    let starters = [
        GuestTest::new("x86_64/c_debug", &[Target::X86_64], &tools, planted_bugs),
        GuestTest::new("x86_64/c_starter_boots_from_a_copy", &[Target::X86_64], &tools, || {
            starter(checkout(), &[])
        }),
        GuestTest::new(
            "x86_64/c_starter_boots_from_the_package",
            &[Target::X86_64],
            &tools,
            || {
                let scratch = tempfile::tempdir()?;
                let sysroot = setup::sysroot(&[Target::X86_64])?;
                let flags = format!("RUSTFLAGS=--sysroot={}", sysroot.display());
                // With Cargo's intermediate files in another place, and in their newer layout.
                let elsewhere = scratch.path().join("intermediate");
                let variables = [
                    flags,
                    format!("CARGO_BUILD_BUILD_DIR={}", elsewhere.display()),
                    "CARGO_UNSTABLE_BUILD_DIR_NEW_LAYOUT=true".into(),
                    "RUSTC_BOOTSTRAP=1".into(),
                ];
                starter(&unpack_package(scratch.path())?, &variables)?;
                ensure!(elsewhere.exists(), "Cargo was not given the settings");
                Ok(())
            },
        ),
    ];
    boots.chain(starters).collect()
}

/// The compiler's flags, and the files that only this machine has.
fn machine(abi: Abi) -> (&'static str, &'static [&'static str]) {
    const RISCV: &[&str] = &["riscv64.c", "riscv64.S"];
    match abi {
        Abi::X86_64 => (
            "--target=x86_64-elf -mcmodel=kernel -mno-red-zone -mgeneral-regs-only",
            &[
                "x86_64.c",
                "x86_64.S",
                "../../c/starter/boot.S",
                "../../c/starter/pvh.c",
                "../../c/starter/qemu.c",
            ],
        ),
        Abi::AArch64 => ("--target=aarch64-elf -mgeneral-regs-only", &["aarch64.c", "aarch64.S"]),
        Abi::RiscV64 => {
            ("--target=riscv64-elf -march=rv64gc -mabi=lp64d -mcmodel=medany -mno-relax", RISCV)
        }
        Abi::RiscV64Lp64 => {
            ("--target=riscv64-elf -march=rv64imac -mabi=lp64 -mcmodel=medany -mno-relax", RISCV)
        }
    }
}

fn compile(abi: Abi, tables: Tables, scratch: &Path) -> Result<()> {
    const FLAGS: &str = "-std=c99 -pedantic -Wall -Wextra -Werror -O1 -ffreestanding -fno-pic -c";
    const PORTABLE: [&str; 7] = [
        "main.c",
        "check.c",
        "frames.c",
        "heap.c",
        "space.c",
        "process.c",
        "../../c/starter/string.c",
    ];
    let (flags, files) = machine(abi);
    let sources = checkout().join(TEST_KERNEL);
    let mut link = Tool::Lld.command();
    for (index, file) in PORTABLE.iter().chain(files).enumerate() {
        let object = scratch.join(format!("{index}.o"));
        let mut clang = Tool::Clang.command();
        clang.current_dir(&sources).args(FLAGS.split(' ')).args(flags.split(' '));
        clang.args(["-I../../c/include", "-I../../c/starter", &format!("-DRAM_BYTES={RAM}")]);
        clang.arg(format!("-DREADY_MADE_TABLES={}", u8::from(tables == Tables::ReadyMade)));
        capture(clang.args([file, "-o"]).arg(&object))?;
        link.arg(object);
    }
    fs::write(scratch.join("libframewright.a"), archive::build(abi, false)?)?;
    let (script, symbols) = match abi {
        Abi::X86_64 => (checkout().join(STARTER).join("kernel.ld"), None),
        Abi::AArch64 => (sources.join("virt.ld"), Some("--defsym=LOAD_ADDRESS=0x40200000")),
        _ => (sources.join("virt.ld"), Some("--defsym=LOAD_ADDRESS=0x80200000")),
    };
    link.current_dir(scratch).args(symbols).arg("-T").arg(script);
    capture(link.args(["--gc-sections", "--fatal-warnings", "libframewright.a", "-o", "kernel"]))
        .map(drop)
}

fn boot(platform: Platform, abi: Abi, tables: Tables) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    compile(abi, tables, scratch.path())?;
    let image = scratch.path().join("kernel");
    // The linker has dropped every function that the kernel does not call.
    let linked = inspect::defined(&object::File::parse(&*fs::read(&image)?)?);
    let unused: Vec<_> = declared()?.difference(&linked).cloned().collect();
    ensure!(
        unused.is_empty() || tables == Tables::ReadyMade,
        "the kernel does not call {unused:?}"
    );

    let guest = Guest { cpus: 2, ram: RAM, ..Guest::new(platform) };
    let log = verdict::judge(platform, &guest.boot(&image, "", io::sink())?)?;
    for line in log.lines().filter(|line| line.starts_with("stack: ")) {
        eprintln!("The C library for {abi:?}, {line}");
    }
    Ok(())
}

/// Copies the starter of `package` to a new folder in `scratch`.
fn copy_starter(package: &Path, scratch: &Path) -> Result<PathBuf> {
    let copy = scratch.join("my kernel");
    fs::create_dir(&copy)?;
    for entry in fs::read_dir(package.join(STARTER))? {
        let entry = entry?;
        if entry.file_type()?.is_file() {
            fs::copy(entry.path(), copy.join(entry.file_name()))?;
        }
    }
    Ok(copy)
}

/// Builds and boots a `copy` of the starter.
fn make_run(copy: &Path, package: &Path, variables: &[String]) -> Result<Transcript> {
    let make = |goal| {
        let mut make = Tool::Make.command();
        make.current_dir(copy).arg(goal).arg(format!("FRAMEWRIGHT={}", package.display()));
        make.args(variables);
        make.arg(format!("QEMU=\"{}\"", Tool::QemuX86_64.path().display()));
        make
    };
    capture(&mut make("all"))?;
    emulator::run(&mut make("run"), Duration::from_secs(60), io::sink())
}

fn planted_bugs() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let copy = copy_starter(checkout(), scratch.path())?;
    fs::copy(checkout().join(TEST_KERNEL).join("debug.c"), copy.join("main.c"))?;
    let run = make_run(&copy, checkout(), &["DEBUG=1".into()])?;
    let log =
        sites::named(&copy.join("build/debug/kernel"), &String::from_utf8_lossy(&run.output))?;
    ensure!(run.end == End::Exited(0), "the kernel failed:\n{log}{}", run.errors);
    sites::check(&log, "by task 7")
}

/// `package` is the checkout or what `cargo package` made of it. `variables` are for `make`.
fn starter(package: &Path, variables: &[String]) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let copy = copy_starter(package, scratch.path())?;
    let run = || make_run(&copy, package, variables);
    let good = run()?;
    let log = String::from_utf8_lossy(&good.output);
    let finished = log.contains("squares: 333338333350000") && log.contains("\ntask  ");
    ensure!(good.end == End::Exited(0) && finished, "the starter failed:\n{log}{}", good.errors);

    let linked = inspect::defined(&object::File::parse(&*fs::read(copy.join("build/kernel"))?)?);
    ensure!(!linked.contains("fw_validate"), "--gc-sections dropped nothing");

    // With no interrupt table, an exception resets the machine.
    const CALL: &str = "    run();";
    let source = fs::read_to_string(copy.join("main.c"))?;
    ensure!(source.contains(CALL), "main.c lacks `{CALL}`");
    fs::write(copy.join("main.c"), source.replace(CALL, "run(); *(volatile char *)0 = 1;"))?;
    fs::remove_file(copy.join("build/main.c.o"))?;
    ensure!(run()?.end == End::Exited(2), "`make run` did not fail after a write to address 0");
    Ok(())
}
