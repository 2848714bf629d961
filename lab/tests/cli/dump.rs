//! `dump` and `symbols`.

use std::alloc::Layout;
use std::mem::MaybeUninit;

use framewright::arena::Arena;

use crate::{assert_refused, stdout};

/// From the micro:bit of `boards/microbit/debug`.
const SAMPLE: &[u8] = include_bytes!("../../samples/board.dump");

/// RAM with a bank 1 KiB in, as a Cortex-M4 would have it, and the offset and size of each of its blocks.
fn plain_ram(size: usize) -> (Vec<u8>, Vec<(usize, usize)>) {
    let mut words = vec![MaybeUninit::new(0x0123_4567_89ab_cdef_u64); size / 8 + 256];
    let start = words.as_mut_ptr().cast::<u8>();
    // SAFETY: the range lies in `words`, each block is freed once, and every byte has been written.
    unsafe {
        let mut arena = Arena::from_raw(start.add(1024), size).unwrap();
        let layouts = [8, 24, 1000, 8, 16, 256, 512, 300]
            .map(|size| Layout::from_size_align(size, 8).unwrap());
        let mut blocks = layouts.map(|it| (arena.alloc(it).unwrap(), it)).to_vec();
        for (block, layout) in [blocks.remove(3), blocks.remove(1)] {
            arena.free(block.cast(), layout).unwrap();
        }
        let live = blocks.iter().map(|(block, _)| (block.addr().get() - start.addr(), block.len()));
        (std::slice::from_raw_parts(start, 8 * words.len()).to_vec(), live.collect())
    }
}

#[test]
fn a_plain_heap_is_found_and_each_block_is_listed() {
    for size in [4 << 10, 64 << 10, 1 << 20] {
        let (ram, live) = plain_ram(size);
        let listing = stdout("dump FILE --base 0x24000000", &ram);
        let used: Vec<_> = listing.lines().filter(|line| line.starts_with("used ")).collect();
        let expected = live
            .iter()
            .map(|(offset, size)| format!("used {size} bytes at {:#x}", 0x2400_0000 + offset));
        assert_eq!(used, expected.collect::<Vec<_>>());
        assert!(
            listing.starts_with("bank at 0x24000400: 2096 bytes used")
                && listing.ends_with("no damage was found\n")
        );
        assert_eq!(stdout("dump FILE --base 0x24000003", &ram[3..]), listing);
    }
}

#[test]
fn an_overflow_into_a_free_chunk_names_the_block_before_it() {
    let (mut ram, live) = plain_ram(4096);
    ram[live[0].0 + 8] = 0;
    let listing = stdout("dump FILE", &ram);
    let damage = listing.split_once("damage: ").unwrap().1;
    assert!(
        damage.starts_with("a free chunk is overwritten") && damage.contains("offset 8 of 8 bytes"),
        "{listing}"
    );
}

#[test]
fn a_debug_heap_has_its_damage_named_and_drawn_wherever_the_dump_is_said_to_start() {
    let svg = tempfile::NamedTempFile::new().unwrap();
    let listing = stdout(&format!("dump FILE --base 0 --svg {}", svg.path().display()), SAMPLE);
    for phrase in [
        "bank at 0x2000",
        "damage: overflow",
        "offset 13 of 13 bytes",
        "damage: write after free",
        "offset 5 of 40 bytes",
        "freed by task 7 at [0x",
    ] {
        assert!(listing.contains(phrase), "{phrase} in {listing}");
    }
    // The legend's swatch, and the two blocks.
    let picture = std::fs::read_to_string(svg).unwrap();
    assert_eq!(picture.lines().find(|it| it.contains("#d55e00")).unwrap().matches('M').count(), 3);
}

#[test]
fn a_dump_that_is_cut_damaged_or_none_is_refused_with_the_cause() {
    let (ram, _) = plain_ram(4096);
    assert_refused("dump FILE", &ram[..4000], "the dump is cut: it has 4000 bytes");
    assert_refused("dump FILE", &ram[..1100], "the dump is cut");
    assert_refused("dump FILE", &ram[1030..], "hold no heap");
    assert_refused("dump FILE", "", "hold no heap");
    assert_refused(
        "dump FILE",
        [&ram[..1060], &[0x41; 500], &ram[1560..]].concat(),
        "tables of the bank at offset 0x400",
    );
    assert_refused("dump FILE", "20000000: 00000000 00000001\r\n", "this is text");
    assert_refused("dump FILE", b"\x7fELF\x01\0", "ELF file");
    assert_refused("dump FILE --svg FILE", &ram, "would overwrite");
}

#[test]
fn symbols_are_refused_for_a_log_without_sites_or_for_another_program() {
    let lab = env!("CARGO_BIN_EXE_framewright-lab");
    assert_refused("symbols samples/board.dump FILE", "at [0x10]", "as an ELF file");
    assert_refused(&format!("symbols {lab} FILE"), "double free (at 0x20000988)", "has no site");
    assert_refused(
        &format!("symbols {lab} FILE"),
        "\u{feff}[1.5] allocated at [0x1, 0x2\r\n",
        "no function at",
    );
}

#[test]
fn the_open_hole_of_a_running_heap_is_no_damage() {
    let (mut words, heap) = (vec![0x0123_4567_89ab_cdef_u64; 512], framewright::arena::Heap::new());
    let start = words.as_mut_ptr().cast::<u8>();
    // SAFETY: the heap has the words until they are read, and each block is freed once.
    let ram = unsafe {
        heap.init(framewright::arena::Bank::from_raw(start, 4096)).unwrap();
        let blocks = [(); 5].map(|()| heap.c_malloc(48));
        [0, 2].into_iter().for_each(|index| heap.c_free(blocks[index]));
        std::slice::from_raw_parts(start, 4096)
    };
    assert!(stdout("dump FILE", ram).ends_with("no damage was found\n"));
}
