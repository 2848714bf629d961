//! Tests of one arena on plain memory, for what a test of the whole heap cannot reach.

use core::ptr::NonNull;
use std::vec::Vec;

use super::free_lists::{BINS, ChunkLists, ListNode, SHORTEST};
use super::span::{GRANULE, LARGEST_SPAN, Span, SpanChunk};
use super::span_arena::SpanArena;
use crate::MisuseKind::{Double, Foreign, Interior};

#[derive(Clone, Copy)]
#[repr(align(4096))]
struct TestPage(#[expect(dead_code)] [u8; 4096]);

/// Runs `test` on an arena with one span of `size` bytes, which lies below the lists' heads.
fn with_arena(
    size: usize,
    test: impl FnOnce(&mut SpanArena, Span, &dyn Fn(&mut SpanArena) -> bool),
) {
    const { assert!(BINS * size_of::<ListNode>() <= size_of::<TestPage>()) };
    let mut ram = Vec::<TestPage>::with_capacity(size.div_ceil(4096) + 1);
    let start = NonNull::new(ram.as_mut_ptr()).unwrap();
    let is_ours = |address: usize| address.wrapping_sub(start.addr().get()) < size;
    // SAFETY: the span and the heads lie in `ram`, which outlives the arena.
    unsafe {
        let lists = ChunkLists::new(start.add(size.div_ceil(4096)).cast());
        let (mut arena, span) =
            (SpanArena::new(lists, &mut [], 0, size), Span::format(start.cast(), size));
        arena.add(span);
        test(&mut arena, span, &|arena| arena.validate(|it| is_ours(it).then_some(span)).is_ok());
    }
}

/// A free chunk of 20 granules between two held ones.
fn three_chunks(arena: &mut SpanArena) -> [SpanChunk; 3] {
    let chunks = [20; 3].map(|len| arena.lists.alloc(len, 8, len).unwrap());
    // SAFETY: the chunk is this arena's, and was never written to.
    unsafe { arena.free(chunks[1]) };
    chunks
}

#[test]
fn the_size_for_a_chunk_is_enough_up_to_the_largest_span() {
    let lengths = (0..14).flat_map(|power| [(1 << power) + 1, 1 << power, 3 << power >> 1]);
    for len in lengths.take(if cfg!(miri) { 20 } else { usize::MAX }) {
        for align in [1, 128, 4096] {
            let size = Span::size_for(SHORTEST.max(len) + (align - 1) / GRANULE);
            assert!(size <= LARGEST_SPAN);
            with_arena(size, |arena, _, _| assert!(arena.lists.alloc(len, align, len).is_some()));
        }
    }
}

#[test]
fn no_granule_but_the_first_of_a_held_chunk_is_taken_for_one_whatever_the_links_are() {
    with_arena(if cfg!(miri) { 16_384 } else { LARGEST_SPAN }, |arena, span, is_sound| {
        let chunks: Vec<_> = core::iter::from_fn(|| arena.lists.alloc(17, 8, 17)).collect();
        // SAFETY: each chunk is this arena's, and each offset is in the span.
        unsafe {
            chunks.iter().step_by(2).for_each(|&chunk| arena.free(chunk));
            assert_eq!(span.find(64).err(), Some(Foreign));
            for (index, chunk) in chunks.iter().enumerate() {
                let found = |offset| span.find(chunk.start() * GRANULE + offset).err();
                let kind = Some(if index % 2 == 0 { Double } else { Interior });
                assert_eq!(found(0), kind.filter(|_| index % 2 == 0));
                assert!((32..chunk.bytes()).step_by(32).all(|offset| found(offset) == kind));
            }
        }
        assert!(is_sound(arena));
    });
}

#[test]
fn a_stray_write_to_any_mark_or_link_that_is_in_use_fails_validation() {
    // Marks, from the free chunk's first: its two ends, those of its neighbours, and a false start.
    let marks = [(0, 0x4013), (19, 0), (-1, 0x4004), (20, 0), (39, 4), (25, 0x8001), (-20, 0x4014)];
    let links = (0..10).map(|word| (word, 0x40));
    for (index, (offset, value)) in marks.into_iter().chain(links).enumerate() {
        with_arena(16_384, |arena, span, is_sound| {
            let mark = Span::mark_offset(three_chunks(arena)[1].start());
            assert!(is_sound(arena));
            let is_mark = index < marks.len();
            let first = if is_mark { mark } else { (mark + 8) & !7 };
            // SAFETY: the word is among the span's marks, and only `validate` runs afterwards.
            unsafe {
                let word = span.start().add(first).cast::<u16>().offset(offset);
                word.write(if is_mark { value } else { word.read() ^ value });
            }
            assert!(!is_sound(arena), "damage {index}");
        });
    }
}

#[test]
fn wrong_figures_fail_validation() {
    let damages: [fn(&mut SpanArena); 3] =
        [|it| it.held += 64, |it| it.lists.free -= 1, |it| it.cached += 64];
    for damage in damages {
        with_arena(16_384, |arena, _, is_sound| {
            three_chunks(arena);
            damage(arena);
            assert!(!is_sound(arena));
        });
    }
}
