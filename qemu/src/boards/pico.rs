//! What the Raspberry Pi Pico's boot ROM demands of a UF2 file.

use std::fs;

use anyhow::{Context, Result, anyhow, ensure};

use super::image::{self, Elf, PAGE, RP2040_FAMILY};
use super::{Board, inspect};
use crate::suite::GuestTest;

/// The second-stage boot loader: the first page, whose last word is its checksum.
const SECOND_STAGE: usize = 256;

pub(super) fn test() -> GuestTest {
    GuestTest::new("boards/pico/uf2-is-fit-to-flash", &[Board::Pico.sheet().target], &[], check)
}

fn check() -> Result<()> {
    let (sheet, directory) = (Board::Pico.sheet(), tempfile::tempdir()?);
    let files = image::write(Board::Pico, directory.path())?;
    let (linked, binary) = (fs::read(files.elf)?, fs::read(files.binary)?);
    let file = fs::read(files.uf2.context("there is no UF2 file")?)?;

    // Read back by another library than the one that wrote it.
    let (flash, families) =
        uf2_decode::convert_from_uf2(&file).map_err(|error| anyhow!("{error:?}"))?;
    ensure!(families == [(RP2040_FAMILY, sheet.flash.start)].into(), "it is for {families:#x?}");
    ensure!(flash.starts_with(&binary), "the UF2 file differs from the binary");
    let (blocks, rest) = file.as_chunks::<512>();
    ensure!(
        rest.is_empty() && blocks.len() == binary.len().div_ceil(PAGE),
        "it has {} bytes",
        file.len()
    );
    for (index, block) in blocks.iter().enumerate() {
        let word = |number: usize| u32::from_le_bytes(block.as_chunks().0[number]) as usize;
        let (size, number, count, end) = (word(4), word(5), word(6), word(127));
        let sound = (size, number, count, end) == (PAGE, index, blocks.len(), 0x0ab1_6f30);
        ensure!(sound, "block {index} has {size} bytes, and is number {number} of {count}");
    }
    check_second_stage(&flash)?;

    let program = Elf::parse(&linked)?;
    inspect::check_vectors(&program, &flash, &sheet, SECOND_STAGE)?;
    ensure!(!inspect::calls_semihosting(&program)?, "the image makes a semihosting call");
    inspect::check_locations(Board::Pico)
}

fn check_second_stage(flash: &[u8]) -> Result<()> {
    let (code, stored) = flash[..SECOND_STAGE].split_last_chunk().context("it has a last word")?;
    let (stored, computed) =
        (u32::from_le_bytes(*stored), crc::Crc::<u32>::new(&crc::CRC_32_MPEG_2).checksum(code));
    ensure!(
        stored == computed,
        "the second stage has checksum {stored:#x}, and needs {computed:#x}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn erased_or_zeroed_flash_is_no_second_stage() {
        assert!(super::check_second_stage(&[0xff; 256]).is_err());
        assert!(super::check_second_stage(&[0; 256]).is_err());
    }
}
