//! Bad frees are refused by kind, and stray writes show in `validate`.

use std::ptr::NonNull;

use framewright::MisuseKind::{Double, Foreign, Interior, WrongSize};
use framewright::ResizeError;

use crate::ram::{KIB, MIB, Ram, bytes, give, is_painted, offset, paint, take};

#[test]
fn every_bad_free_and_resize_is_refused_by_kind_and_changes_nothing() {
    let ranges = [64 * KIB, 2 * MIB].into_iter().take(if cfg!(miri) { 1 } else { 2 });
    for (range, size) in ranges.flat_map(|range| [16, 256, 520, 9000].map(|size| (range, size))) {
        let mut ram = Ram::new(range);
        let control = ram.start();
        let mut arena = ram.arena();
        let [gone, live, next] = [size; 3].map(|size| take(&mut arena, size));
        give(&mut arena, gone, size);
        paint(live, size, 5);
        let before: Vec<_> = arena.chunks().collect();
        let cases = [
            (gone, size, Double),
            (offset(live, -1), 1, Double),
            (offset(next, size as isize + 20_000), 8, Double),
            (offset(live, 1), size, Interior),
            (offset(next, -8), 8, Interior),
            (live, size - 8, WrongSize),
            (live, size + 1, WrongSize),
            (live, 2 * size, WrongSize),
            (live, isize::MAX as usize, WrongSize),
            (control, 8, Foreign),
            (offset(gone, -8), 8, Foreign),
            (offset(control, range as isize), 8, Foreign),
            (NonNull::dangling(), 8, Foreign),
        ];
        for (pointer, size, kind) in cases {
            // SAFETY: both calls are wrong, so they are refused.
            let (freed, resized) = unsafe {
                (arena.free(pointer, bytes(size)), arena.resize(pointer, bytes(size), 8))
            };
            let misuse = freed.unwrap_err();
            assert_eq!((misuse.kind, misuse.address), (kind, pointer.addr().get() as u64));
            assert_eq!(resized, Err(ResizeError::Misuse(misuse)));
        }
        assert_eq!(arena.usable_size(gone).unwrap_err().kind, Double);
        assert_eq!(arena.stats().misuses as usize, 2 * cases.len());
        assert!(arena.chunks().eq(before) && is_painted(live, size, 5));
        arena.validate().unwrap();
    }
}

#[test]
fn any_size_from_the_requested_to_the_usable_one_frees_a_block() {
    let mut ram = Ram::new(KIB);
    let mut arena = ram.arena();
    for size in 17..=24 {
        let block = take(&mut arena, 17);
        give(&mut arena, block, size);
    }
    assert_eq!(arena.stats().used.get(), 0);
}

#[test]
fn validate_finds_a_write_to_the_links_of_a_free_chunk() {
    let ranges = [4 * KIB, 2 * MIB].into_iter().take(if cfg!(miri) { 1 } else { 2 });
    for (range, word) in ranges.flat_map(|range| [(range, 0), (range, 4)]) {
        let mut ram = Ram::new(range);
        let start = ram.start().addr().get();
        let mut arena = ram.arena();
        let [_, gone, _] = [40; 3].map(|size| take(&mut arena, size));
        give(&mut arena, gone, 40);
        paint(offset(gone, word), 4, 9);
        let address = arena.validate().unwrap_err().address as usize;
        assert!(address.wrapping_sub(start) < range, "the report points into the arena");
    }
}

#[test]
fn validate_finds_a_flipped_bit_in_the_list_heads_and_the_start_bits() {
    let mut ram = Ram::new(KIB);
    // SAFETY: the memory is ours, and the arena is only validated while it is damaged.
    let mut arena =
        unsafe { framewright::arena::Arena::from_raw(ram.bytes().as_mut_ptr().cast(), KIB) }
            .unwrap();
    let blocks = [40; 6].map(|size| take(&mut arena, size));
    give(&mut arena, blocks[2], 40);
    // The start bit of the first block, and the bins just below the first block.
    for (byte, bit) in [(offset(ram.start(), 64), 2), (offset(blocks[0], -24), 8)] {
        // SAFETY: the byte is in the range, and was initialised.
        let flip = || unsafe { byte.write(byte.read() ^ bit) };
        flip();
        assert!(arena.validate().is_err());
        flip();
        arena.validate().unwrap();
    }
}
