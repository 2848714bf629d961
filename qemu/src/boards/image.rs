//! `cargo qemu image`: the files that go onto a real board.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use ihex::Record;
use object::read::elf::{ElfFile32, ProgramHeader};
use object::{LittleEndian, Object, ObjectSymbol, elf};
use uftwo::{Block, Flags, Uf2File};

use super::Board;
use crate::process::checkout;

/// What erased flash reads as.
const ERASED: u8 = 0xff;
pub(super) const RP2040_FAMILY: u32 = 0xe48b_ff56;
/// The Pico's boot ROM ignores a block that is not exactly one page of flash.
pub(super) const PAGE: usize = 256;

pub(super) type Elf<'a> = ElfFile32<'a, LittleEndian>;

#[derive(Args)]
pub struct Image {
    board: Board,
    /// Where the files go [default: target/images]
    #[arg(long, value_name = "DIRECTORY")]
    output: Option<PathBuf>,
}

impl Image {
    pub fn run(self) -> Result<()> {
        let directory = self.output.unwrap_or_else(|| checkout().join("target/images"));
        let Files { elf, binary, hex, uf2 } = write(self.board, &directory)?;
        println!("{}\n{}\n{}", elf.display(), binary.display(), hex.display());
        if let Some(uf2) = uf2 {
            println!("{}", uf2.display());
        }
        let (size, start) = (fs::metadata(binary)?.len(), self.board.sheet().flash.start);
        eprintln!("The binary has {size} bytes, and goes to address {start:#010x}");
        Ok(())
    }
}

pub(super) struct Files {
    pub elf: PathBuf,
    pub binary: PathBuf,
    pub hex: PathBuf,
    /// For a board whose boot loader takes one.
    pub uf2: Option<PathBuf>,
}

pub(super) fn write(board: Board, directory: &Path) -> Result<Files> {
    let sheet = board.sheet();
    let linked = fs::read(board.for_flashing().image()?)?;
    let flash = flash_contents(&Elf::parse(&linked)?, &sheet.flash)?;
    let save = |extension: &str, bytes: &[u8]| {
        let path = directory.join(sheet.folder).with_extension(extension);
        let written = fs::create_dir_all(directory).and_then(|()| fs::write(&path, bytes));
        written.with_context(|| format!("cannot write {}", path.display())).map(|()| path)
    };
    Ok(Files {
        elf: save("elf", &linked)?,
        binary: save("bin", &flash)?,
        hex: save("hex", intel_hex(sheet.flash.start.try_into()?, &flash)?.as_bytes())?,
        uf2: (board == Board::Pico).then(|| save("uf2", &uf2(&flash))).transpose()?,
    })
}

/// The address that each part of the program is loaded at, with its bytes.
pub(super) fn loads<'a>(program: &Elf<'a>) -> Result<Vec<(u64, &'a [u8])>> {
    let mut loads = Vec::new();
    for segment in program.elf_program_headers() {
        let bytes =
            segment.data(LittleEndian, program.data()).ok().context("a damaged ELF file")?;
        if segment.p_type(LittleEndian) == elf::PT_LOAD && !bytes.is_empty() {
            loads.push((segment.p_paddr(LittleEndian).into(), bytes));
        }
    }
    Ok(loads)
}

pub(super) fn symbol(program: &Elf<'_>, name: &str) -> Result<u64> {
    let symbol = program.symbol_by_name(name);
    Ok(symbol.with_context(|| format!("the program has no symbol {name}"))?.address())
}

/// The flash from its start to the program's end.
fn flash_contents(program: &Elf<'_>, flash: &Range<u64>) -> Result<Vec<u8>> {
    let mut contents = Vec::new();
    for (start, bytes) in loads(program)? {
        let end = start + bytes.len() as u64;
        ensure!(
            flash.start <= start && end <= flash.end,
            "the program loads {start:#x}..{end:#x}, outside the flash at {flash:#x?}"
        );
        let offset = (start - flash.start) as usize;
        contents.resize(contents.len().max(offset + bytes.len()), ERASED);
        contents[offset..][..bytes.len()].copy_from_slice(bytes);
    }
    Ok(contents)
}

/// `start` is a multiple of 16, so no record crosses into the next 64 KiB.
fn intel_hex(start: u32, bytes: &[u8]) -> Result<String> {
    let mut records = Vec::new();
    for (address, row) in (start..).step_by(16).zip(bytes.chunks(16)) {
        if address == start || address as u16 == 0 {
            records.push(Record::ExtendedLinearAddress((address >> 16) as u16));
        }
        records.push(Record::Data { offset: address as u16, value: row.into() });
    }
    records.push(Record::EndOfFile);
    Ok(ihex::create_object_file_representation(&records)?)
}

/// The Pico's file for `flash`, which is the flash from its start.
fn uf2(flash: &[u8]) -> Vec<u8> {
    let mut pages = flash.to_vec();
    pages.resize(flash.len().next_multiple_of(PAGE), ERASED);
    let start = Board::Pico.sheet().flash.start as usize;
    let blocks = pages.chunks(PAGE).enumerate().map(|(index, page)| Block {
        flags: Flags::FamilyId,
        board_family_id_or_file_size: RP2040_FAMILY,
        ..Block::new(index, pages.len() / PAGE, page, start + index * PAGE)
    });
    Uf2File::from_blocks(&blocks.collect::<Vec<_>>()).to_bytes()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_hex_file_names_each_64_kib_that_it_enters() {
        let hex = super::intel_hex(0x0800_fff0, &[0; 17]).unwrap();
        let heads: Vec<_> = hex.lines().map(|line| &line[..line.len().min(13)]).collect();
        let expected =
            [":020000040800", ":10FFF0000000", ":020000040801", ":0100000000FF", ":00000001FF"];
        assert_eq!(heads, expected);
    }
}
