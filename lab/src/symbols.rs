//! `cargo lab symbols`: under each site in a log, the function, file and line of its calls.
#![forbid(unsafe_code)]

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use addr2line::Loader;
use anyhow::{Context, Result, anyhow, ensure};
use framewright::MIB;

use crate::input::text;

#[derive(clap::Args)]
pub struct Args {
    /// The program that wrote the log, with its debug information
    elf: PathBuf,
    /// The log
    #[arg(default_value = "/dev/stdin")]
    log: PathBuf,
    /// How far above its linked address the program was loaded
    #[arg(long, default_value = "0", value_parser = |it: &str| text::number(it, "it"))]
    slide: u64,
}

/// How the functions of the allocator and of Rust's library begin, through which every site passes.
const PLUMBING: [&str; 8] =
    ["framewright", "fw_", "alloc::", "core::", "bool>::", "allocator_api2::", "__rust", "__rdl_"];

struct Call {
    function: String,
    place: Option<String>,
}

impl Call {
    /// A method of a trait is plumbing if the trait or the type is.
    fn is_plumbing(&self) -> bool {
        let path = self.function.trim_start_matches(['<', '&']);
        let is_generic = path.split_once(" as ").is_some_and(|(name, _)| !name.contains("::"));
        let is_c = ["malloc", "calloc", "realloc", "free", "aligned_alloc", "memalign"]
            .contains(&path.trim_start_matches('_').trim_end_matches("_r"));
        is_c || PLUMBING
            .iter()
            .any(|it| path.starts_with(it) || is_generic && path.contains(&format!(" as {it}")))
    }
}

pub struct Program {
    loader: Loader,
    slide: u64,
}

impl Program {
    pub fn open(elf: &Path, slide: u64) -> Result<Self> {
        let loader = Loader::new(elf).map_err(|error| anyhow!("{error}"));
        Ok(Self {
            loader: loader
                .with_context(|| format!("cannot read {} as an ELF file", elf.display()))?,
            slide,
        })
    }

    /// The functions that were inlined at `address`, the innermost first, and the one that holds it.
    fn calls(&self, address: u64) -> Vec<Call> {
        let (address, mut calls) = (address.wrapping_sub(self.slide), Vec::new());
        let symbol = self
            .loader
            .find_symbol(address)
            .map(|name| addr2line::demangle_auto(name.into(), None).into_owned());
        let mut frames = self.loader.find_frames(address).ok();
        while let Some(frame) = frames.as_mut().and_then(|it| it.next().ok()?) {
            let function = frame.function.and_then(|name| Some(name.demangle().ok()?.into_owned()));
            let place = frame.location.and_then(|it| Some(format!("{}:{}", it.file?, it.line?)));
            calls.extend(function.or(symbol.clone()).map(|function| Call { function, place }));
        }
        if calls.is_empty() {
            calls.extend(symbol.map(|function| Call { function, place: None }));
        }
        calls
    }

    /// `text` with the calls under each site, and how many sites had any. Plumbing shows only if there is nothing else.
    pub fn name(&self, text: &str) -> (String, usize) {
        let (mut named, mut count) = (String::new(), 0);
        for (_, line) in text::lines(text) {
            named += &format!("{line}\n");
            let calls: Vec<_> = site(line).flat_map(|address| self.calls(address)).collect();
            let has_own = calls.iter().any(|call| !call.is_plumbing());
            count += usize::from(!calls.is_empty());
            for Call { function, place } in
                calls.iter().filter(|call| !has_own || !call.is_plumbing())
            {
                named += &format!(
                    "      {function}{}\n",
                    place.as_ref().map_or(String::new(), |it| format!(" at {it}"))
                );
            }
        }
        (named, count)
    }
}

/// The addresses of a line's `at [0x1a2b, 0x3c4d]`. A line that was cut keeps the whole ones.
fn site(line: &str) -> impl Iterator<Item = u64> {
    let list = line.split_once("at [0x").map_or("", |(_, list)| list);
    let whole = list.split_inclusive([',', ']']).map_while(|word| word.strip_suffix([',', ']']));
    whole.map_while(|word| u64::from_str_radix(word.trim().trim_start_matches("0x"), 16).ok())
}

pub fn run(args: &Args) -> Result<()> {
    let program = Program::open(&args.elf, args.slide)?;
    let log = text::read(&args.log, 256 * MIB).with_context(|| args.log.display().to_string())?;
    ensure!(
        log.lines().any(|line| site(line).next().is_some()),
        "the log has no site, such as `at [0x1a2b, 0x3c4d]`"
    );
    let (named, count) = program.name(&log);
    ensure!(
        count > 0,
        "{} has no function at the log's addresses: it is stripped, is another program, or needs --slide",
        args.elf.display()
    );
    Ok(io::stdout().write_all(named.as_bytes())?)
}
