//! Firmware with no Rust in it: copies of `boards/cmake`, outside the checkout, on the library that `c/board/build` makes.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use object::read::archive::ArchiveFile;
use object::{Object, ObjectSymbol};
use tempfile::TempDir;

use super::library::{Core, Library};
use super::log;
use crate::emulator::{self, End};
use crate::kernels::copy_sources;
use crate::process::{capture, cargo, checkout, unpack_package};
use crate::setup::Tool;
use crate::sites;
use crate::suite::GuestTest;

#[derive(Clone, Copy)]
struct Machine {
    name: &'static str,
    core: Core,
    flags: &'static str,
    flash: u32,
    ram: u32,
}

const fn arm(name: &'static str, core: Core, flags: &'static str, flash: u32) -> Machine {
    Machine { name, core, flags, flash, ram: 0x2000_0000 }
}

const MICROBIT: Machine = arm("microbit", Core::CortexM0, "-mcpu=cortex-m0 --specs=nano.specs", 0);
const AN385: Machine = arm("mps2-an385", Core::CortexM3, "-mcpu=cortex-m3 --specs=nano.specs", 0);
const NETDUINO: Machine = arm(
    "netduinoplus2",
    Core::CortexM4,
    "-mcpu=cortex-m4 -mfloat-abi=hard --specs=nano.specs",
    0x0800_0000,
);
const AN500: Machine =
    arm("mps2-an500", Core::CortexM7, "-mcpu=cortex-m7 -mfloat-abi=hard --specs=picolibc.specs", 0);
const AN505: Machine = Machine {
    ram: 0x3800_0000,
    ..arm("mps2-an505", Core::CortexM33, "-mcpu=cortex-m33 -mfloat-abi=softfp", 0x1000_0000)
};
const HIFIVE1: Machine = Machine {
    name: "hifive1",
    core: Core::Rv32,
    flags: "--target=riscv32-elf -march=rv32imc -mabi=ilp32 -mno-relax -ffreestanding -nostdlib -fuse-ld=lld -Wno-unused-command-line-argument",
    flash: 0x2001_0000,
    ram: 0x8000_0000,
};

/// A copy of the project, with the library in its folder `framewright`.
struct Project {
    machine: Machine,
    folder: PathBuf,
    _scratch: TempDir,
}

impl Project {
    /// On Arm the library also replaces `malloc`.
    fn new(machine: Machine, package: Option<&Path>, shape: fn(&mut Library)) -> Result<Self> {
        // They share a folder for Cargo's work.
        static TURN: Mutex<()> = Mutex::new(());

        let scratch = tempfile::tempdir()?;
        let folder = scratch.path().join("my firmware");
        fs::create_dir(&folder)?;
        for entry in fs::read_dir(checkout().join("boards/cmake"))?.flatten() {
            fs::copy(entry.path(), folder.join(entry.file_name()))?;
        }
        let out = Some(folder.join("framewright"));
        let mut library = Library {
            core: machine.core,
            out,
            libc: machine.core != Core::Rv32,
            debug: false,
            record: None,
        };
        shape(&mut library);
        let mut build = library.command(package.unwrap_or(checkout()))?;
        if package.is_some() {
            build.env_remove("FRAMEWRIGHT_BUILD_DIR");
        }
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        capture(&mut build)?;
        Ok(Self { machine, folder, _scratch: scratch })
    }

    /// The compiler and its flags.
    fn compiler(&self, more: &str) -> (PathBuf, String) {
        let Machine { flags, flash, ram, core, .. } = self.machine;
        let compiler = if core == Core::Rv32 { Tool::Clang } else { Tool::ArmGcc };
        (
            compiler.path(),
            format!("{flags} {more} -Wl,--defsym=FLASH_AT={flash:#x},--defsym=RAM_AT={ram:#x}"),
        )
    }

    fn cmake(&self, flags: &str, settings: &[String]) -> Result<PathBuf> {
        let (compiler, flags) = self.compiler(flags);
        let build = tempfile::tempdir_in(&self.folder)?.keep();
        let mut configure = Tool::Cmake.command();
        configure.arg("-S").arg(&self.folder).arg("-B").arg(&build).args(settings);
        configure.args([
            "-DCMAKE_SYSTEM_NAME=Generic",
            "-DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY",
        ]);
        capture(
            configure
                .arg(format!("-DCMAKE_C_COMPILER={}", compiler.display()))
                .arg(format!("-DCMAKE_C_FLAGS={flags}")),
        )?;
        capture(Tool::Cmake.command().arg("--build").arg(&build))?;
        Ok(build.join("firmware"))
    }

    fn make(&self) -> Result<PathBuf> {
        let (compiler, flags) = self.compiler("");
        capture(
            Tool::Make
                .command()
                .current_dir(&self.folder)
                .arg(format!("CC={}", compiler.display()))
                .arg(format!("CFLAGS={flags}")),
        )?;
        Ok(self.folder.join("firmware"))
    }

    /// The log, with its sites named. It has `phrases`, and the firmware `succeeds` or does not.
    fn boot(&self, image: &Path, succeeds: bool, phrases: &[&str]) -> Result<String> {
        let (program, machine) = match self.machine.core {
            Core::Rv32 => (Tool::QemuRiscV32, "sifive_e,revb=on"),
            _ => (Tool::QemuArm, self.machine.name),
        };
        let mut qemu = emulator::qemu(program);
        qemu.args([
            "-machine",
            machine,
            "-icount",
            "shift=6,sleep=off",
            "-chardev",
            "stdio,id=out",
        ]);
        qemu.args(["-semihosting-config", "enable=on,target=native,chardev=out", "-kernel"])
            .arg(image);
        let run = emulator::run(&mut qemu, Duration::from_secs(30), std::io::sink())?;
        let text = sites::named(image, &String::from_utf8_lossy(&run.output))?;
        ensure!(
            (run.end == End::Exited(0)) == succeeds,
            "the firmware ended with {:?}:\n{text}{}",
            run.end,
            run.errors
        );
        log::expect(&text, phrases).map(|()| text)
    }

    /// The global names that the archive defines.
    fn names(&self) -> Result<BTreeSet<String>> {
        let bytes = fs::read(self.folder.join("framewright/libframewright_board.a"))?;
        let member =
            ArchiveFile::parse(&*bytes)?.members().next().context("the archive is empty")??;
        let file = object::File::parse(member.data(&*bytes)?)?;
        let defined = file.symbols().filter(|it| it.is_global() && !it.is_undefined());
        Ok(defined.map(|it| it.name().map(String::from)).collect::<Result<_, _>>()?)
    }

    /// It defines what the header declares, but for the start, and otherwise only what it was asked to replace.
    fn check_names(&self) -> Result<()> {
        let header = fs::read_to_string(self.folder.join("framewright/framewright_board.h"))?;
        let code = header.lines().filter(|line| !line.starts_with([' ', '/', '#']));
        let declared = code.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next());
        let declared: BTreeSet<_> =
            declared.filter(|&name| name != "fw_board_start").map(String::from).collect();
        let is_replaced = |name: &&String| {
            let name = name.strip_prefix('_').and_then(|it| it.strip_suffix("_r")).unwrap_or(name);
            let names = "malloc calloc realloc free cfree aligned_alloc memalign posix_memalign valloc pvalloc \
                         mallinfo mallopt malloc_stats malloc_trim malloc_usable_size";
            self.machine.core != Core::Rv32 && names.split(' ').any(|it| it == name)
        };
        let defined = self.names()?;
        let odd: Vec<_> =
            declared.symmetric_difference(&defined).filter(|it| !is_replaced(it)).collect();
        ensure!(odd.is_empty(), "the header and the archive disagree on {odd:?}");
        Ok(())
    }
}

fn runs(project: &Project, image: &Path) -> Result<()> {
    project.check_names()?;
    let linked = fs::read(image)?;
    let has_sbrk = object::File::parse(&*linked)?
        .symbols()
        .any(|it| it.name().is_ok_and(|name| name.contains("sbrk")));
    ensure!(!has_sbrk, "the C library's own allocator is linked");
    project.boot(image, true, &["finished"]).map(drop)
}

fn with_cmake(machine: Machine) -> Result<()> {
    let project = Project::new(machine, None, |_| {})?;
    runs(&project, &project.cmake("", &[])?)
}

fn from_the_package() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let project = Project::new(MICROBIT, Some(&unpack_package(scratch.path())?), |_| {})?;
    runs(&project, &project.cmake("", &[])?)?;
    runs(&project, &project.make()?)?;
    project
        .boot(&project.cmake("-DSTOPS", &[])?, false, &["framewright: double free", "trapped"])
        .map(drop)
}

/// The emulated board has no floating point, so this only links.
fn links_with_each_float_abi() -> Result<()> {
    let cores: [(fn(&mut Library), _); 2] = [
        (|it| it.core = Core::Rv32f, "-march=rv32imfc -mabi=ilp32f"),
        (|it| it.core = Core::Rv32d, "-march=rv32imfdc -mabi=ilp32d"),
    ];
    cores.into_iter().try_for_each(|(shape, flags)| {
        Project::new(HIFIVE1, None, shape)?.cmake(flags, &[]).map(drop)
    })
}

fn planted_bugs() -> Result<()> {
    let project = Project::new(AN385, None, |it| (it.debug, it.record) = (true, Some(16)))?;
    let text =
        project.boot(&project.cmake("", &["-DPROGRAM=planted".into()])?, true, &["finished"])?;
    sites::check(&text, "by task 7")?;
    let file = project.folder.join("capture.log");
    fs::write(&file, text)?;
    let answer: serde_json::Value =
        serde_json::from_str(&capture(sites::lab()?.args(["fit", "--json"]).arg(file))?)?;
    ensure!(
        answer["smallest_bytes"].as_u64().is_some_and(|it| (3000..3400).contains(&it)),
        "`fit` answers {answer}"
    );
    Ok(())
}

/// Has Cargo download the crate that holds the kernel.
fn freertos_source() -> Result<PathBuf> {
    let metadata = capture(cargo(&checkout().join("boards")).args([
        "metadata",
        "--format-version=1",
        "--locked",
    ]))?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let package = metadata["packages"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|it| it["name"] == "freertos-next");
    let manifest = package
        .and_then(|it| it["manifest_path"].as_str())
        .context("Cargo does not know FreeRTOS")?;
    Ok(Path::new(manifest).with_file_name("FreeRTOS-Kernel"))
}

/// The project that the package gives a newcomer.
fn freertos_starter() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let project = Project::new(AN385, None, |_| {})?;
    copy_sources(&unpack_package(scratch.path())?.join("c/board/starter"), &project.folder)?;
    let mut make = Tool::Make.command();
    make.current_dir(&project.folder).arg(format!("CC={}", Tool::ArmGcc.path().display()));
    make.arg("--always-make").arg(format!("FREERTOS={}", freertos_source()?.display()));
    let (image, script) = (project.folder.join("firmware"), project.folder.join("board.ld"));
    capture(&mut make)?;
    project.boot(&image, true, &["is done", "is done"])?;

    fs::write(&script, fs::read_to_string(&script)?.replace("_Min_Stack_Size", "unknown"))?;
    capture(&mut make)?;
    project.boot(&image, false, &["the heap has no RAM"]).map(drop)
}

/// The same checks and tasks with each of `flags`, on each of `peers`. The empty name is our heap.
fn freertos(project: &Project, peers: &[&str], flags: &[&str]) -> Result<()> {
    let application = checkout().join("boards/freertos/src");
    for (flags, &peer) in flags.iter().flat_map(|it| peers.iter().map(move |peer| (it, peer))) {
        let settings = [
            ("PROGRAM", "freertos".into()),
            ("KERNEL", freertos_source()?),
            ("APPLICATION", application.clone()),
            ("PEER", peer.into()),
        ];
        let settings = settings.map(|(name, value)| format!("-D{name}={}", value.display()));
        let image = project.cmake(&format!("-DconfigTOTAL_HEAP_SIZE=6000 {flags}"), &settings)?;
        project
            .boot(&image, true, &["it heeds the settings", "finished"])
            .with_context(|| format!("{flags} {peer}"))?;
    }
    Ok(())
}

pub(super) fn tests() -> Vec<GuestTest> {
    fn test(
        machine: Machine,
        name: &str,
        body: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> GuestTest {
        let tools: &[_] = match machine.core {
            Core::Rv32 => &[Tool::Clang, Tool::Lld, Tool::QemuRiscV32],
            _ => &[Tool::ArmGcc, Tool::Newlib, Tool::Picolibc, Tool::QemuArm],
        };
        let tools = [tools, &[Tool::Cmake, Tool::Make]].concat();
        GuestTest::new(
            format!("boards/{}/{name}", machine.name),
            &[machine.core.target()],
            &tools,
            body,
        )
    }
    const HEAP_4: &[&str] = &[
        "-DconfigFRAMEWRIGHT_HEAP=4",
        "-DconfigFRAMEWRIGHT_HEAP=4 -DconfigAPPLICATION_ALLOCATED_HEAP=1",
    ];
    let mut tests = Vec::from(
        [AN385, NETDUINO, AN500, AN505, HIFIVE1]
            .map(|it| test(it, "cmake", move || with_cmake(it))),
    );
    tests.extend([
        test(MICROBIT, "cmake", from_the_package),
        test(HIFIVE1, "cmake-links-with-each-float-abi", links_with_each_float_abi),
        test(AN385, "cmake-with-debug-and-recording", planted_bugs),
        test(AN385, "freertos", || {
            freertos(&Project::new(AN385, None, |it| it.libc = false)?, &["", "heap_4.c"], HEAP_4)
        }),
        test(AN385, "freertos-starter", freertos_starter),
        test(AN385, "freertos-and-malloc", || {
            let flags = "-DconfigFRAMEWRIGHT_HEAP=4 -DWITH_MALLOC";
            freertos(&Project::new(AN385, None, |_| {})?, &[""], &[flags])
        }),
        test(NETDUINO, "freertos", || {
            let machine = Machine { flags: "-mcpu=cortex-m4 --specs=nano.specs", ..NETDUINO };
            let project = Project::new(machine, None, |it| it.libc = false)?;
            freertos(&project, &["", "heap_5.c"], &["-DconfigFRAMEWRIGHT_HEAP=5"])
        }),
    ]);
    tests
}
