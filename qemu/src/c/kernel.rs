//! Boots the test kernel in `qemu/c-kernel`, and a copy of the starter in `c/starter`.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Result, ensure};

use super::{Abi, Variant, archive, declared, inspect};
use crate::emulator::{self, End, Transcript};
use crate::kernels::guest::{Guest, MIB, Platform};
use crate::kernels::{copy_sources, verdict};
use crate::process::{capture, checkout, unpack_package};
use crate::setup::{self, Target, Tool};
use crate::sites;
use crate::suite::GuestTest;

const STARTER: &str = "c/starter";
const TEST_KERNEL: &str = "qemu/c-kernel";
/// The starter's variable for that architecture.
const I686: &str = "ARCH=i686";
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
        (Platform::I686, Abi::I686),
        (Platform::AArch64, Abi::AArch64),
        (Platform::RiscV64, Abi::RiscV64),
    ];
    let boots = machines.into_iter().flat_map(|it| {
        [
            (it, EVERY_FUNCTION, Tables::Own, Variant::Fast),
            (it, "c_process", Tables::ReadyMade, Variant::Fast),
        ]
    });
    let boots = boots.chain([
        ((Platform::RiscV64, Abi::RiscV64Lp64), EVERY_FUNCTION, Tables::Own, Variant::Fast),
        (machines[0], EVERY_FUNCTION, Tables::Own, Variant::Small),
        (machines[0], EVERY_FUNCTION, Tables::Own, Variant::Tiny),
    ]);
    let boots = boots.map(|((platform, abi), name, tables, variant)| {
        let suffix = match (abi, variant) {
            (Abi::RiscV64Lp64, _) => "_with_soft_float",
            (_, Variant::Small) => "_with_the_small_library",
            (_, Variant::Tiny) => "_with_the_tiny_library",
            _ => "",
        };
        let (name, tools) = (
            platform.test_name(&format!("{name}{suffix}")),
            [platform.tools(), &[Tool::Clang, Tool::Lld]].concat(),
        );
        GuestTest::new(name, &[abi.target()], &tools, move || boot(platform, abi, tables, variant))
    });
    let tools = [Tool::QemuX86_64, Tool::Make, Tool::Clang, Tool::Lld];
    let starters = [
        GuestTest::new("x86_64/c_debug", &[Target::X86_64], &tools, planted_bugs),
        GuestTest::new("x86_64/c_starter_boots_from_a_copy", &[Target::X86_64], &tools, || {
            starter(checkout(), &[])
        }),
        GuestTest::new(
            "x86_64/c_kernel_starts_without_the_heap",
            &[Target::X86_64],
            &tools,
            frames_only,
        ),
        GuestTest::new(
            "i686/c_starter_boots_from_a_copy",
            &[Target::I686],
            &[Tool::QemuI386, Tool::Make, Tool::Clang, Tool::Lld],
            || starter(checkout(), &[I686.into()]),
        ),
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
                "pc.c",
                "x86_64.c",
                "x86_64.S",
                "../../c/starter/x86_64/boot.S",
                "../../c/starter/x86_64/pvh.c",
                "../../c/starter/map.c",
                "../../c/starter/qemu.c",
            ],
        ),
        Abi::I686 => (
            "--target=i686-elf -mgeneral-regs-only",
            &[
                "pc.c",
                "i686.c",
                "i686.S",
                "../../c/starter/i686/boot.S",
                "../../c/starter/i686/divide.c",
                "../../c/starter/i686/multiboot.c",
                "../../c/starter/map.c",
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

fn compile(abi: Abi, tables: Tables, variant: Variant, scratch: &Path) -> Result<()> {
    const FLAGS: &str = "-std=c99 -pedantic -Wall -Wextra -Werror -O1 -ffreestanding -fno-pic -c";
    const PORTABLE: [&str; 9] = [
        "main.c",
        "check.c",
        "frames.c",
        "placement.c",
        "heap.c",
        "failure.c",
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
        clang.arg(format!("-DNO_CACHES={}", u8::from(variant == Variant::Tiny)));
        // As docs/c.md states.
        clang.arg(format!("-DSTACK_LIMIT={}", if variant == Variant::Small { 4224 } else { 4096 }));
        capture(clang.args([file, "-o"]).arg(&object))?;
        link.arg(object);
    }
    fs::write(scratch.join("libframewright.a"), archive::build(abi, variant, &declared()?)?)?;
    let (script, symbol) = match abi {
        Abi::X86_64 => {
            (checkout().join(STARTER).join("kernel.ld"), "KERNEL_OFFSET=0xffffffff80000000")
        }
        Abi::I686 => (checkout().join(STARTER).join("kernel.ld"), "KERNEL_OFFSET=0xc0000000"),
        Abi::AArch64 => (sources.join("virt.ld"), "LOAD_ADDRESS=0x40200000"),
        _ => (sources.join("virt.ld"), "LOAD_ADDRESS=0x80200000"),
    };
    link.current_dir(scratch).args(["--defsym", symbol]).arg("-T").arg(script);
    capture(link.args(["--gc-sections", "--fatal-warnings", "libframewright.a", "-o", "kernel"]))
        .map(drop)
}

fn boot(platform: Platform, abi: Abi, tables: Tables, variant: Variant) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    compile(abi, tables, variant, scratch.path())?;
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
        eprintln!("The {variant:?} C library for {abi:?}, {line}");
    }
    Ok(())
}

/// Copies the starter of `package` to a new folder in `scratch`.
fn copy_starter(package: &Path, scratch: &Path) -> Result<PathBuf> {
    let copy = scratch.join("my kernel");
    copy_sources(&package.join(STARTER), &copy)?;
    Ok(copy)
}

/// Builds and boots a `copy` of the starter.
fn make_run(copy: &Path, package: &Path, variables: &[String]) -> Result<Transcript> {
    let qemu =
        if variables.iter().any(|it| it == I686) { Tool::QemuI386 } else { Tool::QemuX86_64 };
    let make = |goal| {
        let mut make = Tool::Make.command();
        make.current_dir(copy).arg(goal).arg(format!("FRAMEWRIGHT={}", package.display()));
        make.args(variables);
        make.arg(format!("QEMU=\"{}\"", qemu.path().display()));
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
    let own = String::from_utf8_lossy(&run.output);
    ensure!(own.contains("my kernel/main.c:"), "the starter named no line by itself:\n{own}");
    sites::check(&log, "by task 7")
}

/// Links the starter with an archive that has no heap.
fn frames_only() -> Result<()> {
    const CALLS: [&str; 5] =
        ["fw_kind_from_e820", "fw_init_frames", "fw_frame_alloc", "fw_frame_free", "fw_get_stats"];
    let scratch = tempfile::tempdir()?;
    let copy = copy_starter(checkout(), scratch.path())?;
    fs::copy(checkout().join(TEST_KERNEL).join("frames_only.c"), copy.join("main.c"))?;
    let (out, only) = (Some(copy.join("framewright")), CALLS.map(String::from).into());
    super::Library { target: Abi::X86_64, out, debug: false, small: false, tiny: false, only }
        .write()?;
    let run = make_run(&copy, checkout(), &[])?;
    ensure!(
        run.end == End::Exited(0),
        "the kernel failed:\n{}{}",
        String::from_utf8_lossy(&run.output),
        run.errors
    );
    Ok(())
}

/// `package` is the checkout or what `cargo package` made of it. `variables` are for `make`.
fn starter(package: &Path, variables: &[String]) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let copy = copy_starter(package, scratch.path())?;
    let build =
        copy.join(if variables.iter().any(|it| it == I686) { "build/i686" } else { "build" });
    let run = || make_run(&copy, package, variables);
    let good = run()?;
    let log = String::from_utf8_lossy(&good.output);
    let finished = log.contains("squares: 333338333350000") && log.contains("\ntask  ");
    ensure!(good.end == End::Exited(0) && finished, "the starter failed:\n{log}{}", good.errors);

    let linked = inspect::defined(&object::File::parse(&*fs::read(build.join("kernel"))?)?);
    ensure!(!linked.contains("fw_validate"), "--gc-sections dropped nothing");

    // With no interrupt table, an exception resets the machine.
    const CALL: &str = "    run();";
    let source = fs::read_to_string(copy.join("main.c"))?;
    ensure!(source.contains(CALL), "main.c lacks `{CALL}`");
    fs::write(copy.join("main.c"), source.replace(CALL, "run(); *(volatile char *)0 = 1;"))?;
    fs::remove_file(build.join("main.c.o"))?;
    ensure!(run()?.end == End::Exited(2), "`make run` did not fail after a write to address 0");
    Ok(())
}
