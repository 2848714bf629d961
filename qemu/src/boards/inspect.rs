//! Holds an image for flashing against its chip's data sheet.

use std::fs;
use std::ops::Range;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use ihex::Record;
use object::{Architecture, Object, ObjectSection, ObjectSegment};

use super::board::Sheet;
use super::image::{self, Elf, symbol};
use super::{Board, log};
use crate::process::capture;

/// Statics must leave the demo this much for its heap.
const LEAST_HEAP: u64 = 9 * 1024;

pub(super) fn check(board: Board) -> Result<()> {
    let (sheet, directory) = (board.sheet(), tempfile::tempdir()?);
    let files = image::write(board, directory.path())?;
    let (linked, binary) = (fs::read(files.elf)?, fs::read(files.binary)?);
    let program = Elf::parse(&linked)?;

    for (address, bytes) in image::loads(&program)? {
        ensure!(within(&sheet.flash, address, bytes.len() as u64), "{address:#x} is not flash");
        let offset = (address - sheet.flash.start) as usize;
        ensure!(binary[offset..].starts_with(bytes), "the binary differs from the ELF file");
    }
    let hex = read_hex(&fs::read_to_string(files.hex)?, sheet.flash.start)?;
    ensure!(hex == binary, "the HEX file differs from the binary");
    check_ram(&program, &sheet)?;
    if board == Board::Netduinoplus2 {
        let ccm = symbol(&program, "_ccm_start")?..symbol(&program, "_ccm_end")?;
        ensure!(ccm == (0x1000_0000..0x1001_0000), "the core-coupled RAM is at {ccm:#x?}");
    }

    if program.architecture() == Architecture::Arm {
        check_vectors(&program, &binary, &sheet, 0)?;
    } else {
        ensure!(program.entry() == sheet.flash.start, "the entry is at {:#x}", program.entry());
        ensure!(!riscv_instructions(code(&program)?).any(is_lr_or_sc), "it has `lr` or `sc`");
    }

    symbol(&program, "_SEGGER_RTT")?;
    ensure!(!calls_semihosting(&program)?, "the image makes a semihosting call");
    let emulated = fs::read(board.emulated().image()?)?;
    ensure!(calls_semihosting(&Elf::parse(&emulated)?)?, "the search misses semihosting calls");
    Ok(())
}

/// probe-rs shows no locations at all unless the debug information has one for every log statement.
pub(super) fn check_locations(board: Board) -> Result<()> {
    let unlocated = |image| capture(Command::new(log::decoder()?).arg("--unlocated").arg(image));
    let missing = unlocated(board.for_flashing().image()?)?;
    ensure!(missing.is_empty(), "these log statements have no location:\n{missing}");
    let stripped = unlocated(Board::Microbit.emulated().image()?)?;
    ensure!(!stripped.is_empty(), "the search misses statements without a location");
    Ok(())
}

fn within(range: &Range<u64>, start: u64, size: u64) -> bool {
    range.start <= start && start + size <= range.end
}

fn check_ram(program: &Elf<'_>, sheet: &Sheet) -> Result<()> {
    for segment in program.segments() {
        let fits = |range| within(range, segment.address(), segment.size());
        ensure!(fits(&sheet.flash) || fits(&sheet.ram), "{:#x} is not memory", segment.address());
    }
    let heap = symbol(program, "__sheap")?..symbol(program, "_stack_limit")?;
    let top = symbol(program, "_stack_start")?;
    ensure!(top == sheet.ram.end, "the stack starts at {top:#x}");
    ensure!(
        sheet.ram.start < heap.start && heap.start + LEAST_HEAP <= heap.end && heap.end < top,
        "the heap is at {heap:#x?}"
    );
    Ok(())
}

/// The vectors lie `offset` bytes into the flash.
pub(super) fn check_vectors(
    program: &Elf<'_>,
    binary: &[u8],
    sheet: &Sheet,
    offset: usize,
) -> Result<()> {
    const RESET: usize = 1;
    const HARD_FAULT: usize = 3;

    let table = program.section_by_name(".vector_table").context("there is no vector table")?;
    ensure!(
        table.address() == sheet.flash.start + offset as u64,
        "the vectors are at {:#x}",
        table.address()
    );
    let words = binary[offset..][..table.size() as usize].as_chunks().0;
    let vectors: Vec<u64> = words.iter().map(|&word| u32::from_le_bytes(word).into()).collect();
    ensure!(vectors[0] == sheet.ram.end, "the initial stack pointer is {:#x}", vectors[0]);
    ensure!(vectors[RESET] == program.entry(), "the reset vector is not the entry point");
    let image = sheet.flash.start..sheet.flash.start + binary.len() as u64;
    for (number, &vector) in vectors.iter().enumerate().skip(RESET) {
        let (thumb, unused) = (vector % 2 == 1, vector == 0 && number > HARD_FAULT);
        ensure!(unused || thumb && image.contains(&vector), "vector {number} is {vector:#x}");
    }
    Ok(())
}

/// The bytes of a HEX file that runs from `start` without a gap.
fn read_hex(text: &str, start: u64) -> Result<Vec<u8>> {
    let (mut bytes, mut upper) = (Vec::new(), 0);
    for record in ihex::Reader::new(text) {
        match record? {
            Record::ExtendedLinearAddress(half) => upper = u64::from(half) << 16,
            Record::Data { offset, value } => {
                let address = upper + u64::from(offset);
                ensure!(address == start + bytes.len() as u64, "a record is for {address:#x}");
                bytes.extend(value);
            }
            Record::EndOfFile => return Ok(bytes),
            other => bail!("the HEX file has a {other:?}"),
        }
    }
    bail!("the HEX file has no end record")
}

fn code<'a>(program: &Elf<'a>) -> Result<&'a [u8]> {
    Ok(program.section_by_name(".text").context("there is no code")?.data()?)
}

fn halfwords(code: &[u8]) -> impl Iterator<Item = u32> {
    code.as_chunks().0.iter().map(|&half| u16::from_le_bytes(half).into())
}

fn riscv_instructions(code: &[u8]) -> impl Iterator<Item = u32> {
    let mut halves = halfwords(code);
    std::iter::from_fn(move || match halves.next()? {
        low if low & 0b11 == 0b11 => Some(low | halves.next()? << 16),
        compressed => Some(compressed),
    })
}

fn is_lr_or_sc(instruction: u32) -> bool {
    const ATOMIC: u32 = 0b010_1111;
    instruction & 0x7f == ATOMIC && matches!(instruction >> 27, 0b00010 | 0b00011)
}

pub(super) fn calls_semihosting(program: &Elf<'_>) -> Result<bool> {
    const BKPT_0XAB: u32 = 0xbeab;
    const EBREAK: u32 = 0x0010_0073;
    Ok(match program.architecture() {
        Architecture::Arm => halfwords(code(program)?).any(|half| half == BKPT_0XAB),
        _ => riscv_instructions(code(program)?).any(|instruction| instruction == EBREAK),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lr_and_sc_are_found_among_compressed_instructions() {
        let (nop, lr, sc, amoadd) = (0x0001u16, 0x1005_252fu32, 0x18b5_252fu32, 0x00b5_252fu32);
        for (instruction, found) in [(lr, true), (sc, true), (amoadd, false)] {
            let code = [&nop.to_le_bytes()[..], &instruction.to_le_bytes()].concat();
            assert_eq!(riscv_instructions(&code).any(is_lr_or_sc), found, "{instruction:#x}");
        }
    }
}
