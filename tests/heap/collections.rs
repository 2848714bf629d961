//! Collections over `allocator-api2`.

use allocator_api2::alloc::Allocator;
use allocator_api2::boxed::Box;
use allocator_api2::vec::Vec;

use super::machine::*;

#[test]
fn boxes_vectors_and_hash_maps_live_in_the_heap() {
    let (memory, count) = (smp(8 * MIB), rounds(20_000));
    {
        let (boxed, nothing) = (Box::new_in([7u8; 100], memory), Box::new_in((), memory));
        let (mut list, mut map) = (Vec::new_in(memory), hashbrown::HashMap::new_in(memory));
        for n in 0..count {
            list.push(n);
            map.insert(n, 3 * n);
        }
        assert!(memory.stats().used().get() as usize > 3 * count * size_of::<usize>());
        assert!(list.try_reserve(8 * MIB).is_err() && map.try_reserve(8 * MIB).is_err());
        list.truncate(50);
        list.shrink_to_fit();
        assert!(list.iter().all(|n| map[n] == 3 * n));
        assert_eq!((*boxed, *nothing), ([7; 100], ()));
    }
    assert_all_returned(memory);
}

#[test]
fn blocks_come_with_their_real_length() {
    let memory = smp(4 * MIB);
    for (size, usable) in [(0, 0), (130, 144), (3000, 3072), (200_000, 49 * 4096)] {
        let block = memory.allocate(layout(size, 8)).unwrap();
        assert_eq!(block.len(), usable);
        // SAFETY: the block is live, and that size fits it.
        unsafe { memory.deallocate(block.cast(), layout(usable, 8)) };
    }
    assert_all_returned(memory);
}

#[test]
fn growing_zeroes_the_new_bytes_and_any_resize_may_change_the_alignment() {
    let memory = smp(MIB);
    free_all(memory, exhaust(memory, 3000));
    let mut old = layout(0, 1);
    let mut block = memory.allocate(old).unwrap();
    let steps = [(9, 1), (15, 1), (2000, 8), (2500, 8), (2500, 8192), (40, 32_768), (0, 64)];
    for new in steps.map(|(size, align)| layout(size, align)) {
        // SAFETY: the block is live with layout `old`, and used within its length.
        unsafe {
            block.cast::<u8>().write_bytes(1, block.len());
            if new.size() >= old.size() {
                block = memory.grow_zeroed(block.cast(), old, new).unwrap();
                assert!(block.as_ref()[old.size()..].iter().all(|&byte| byte == 0));
            } else {
                block = memory.shrink(block.cast(), old, new).unwrap();
            }
            assert!(block.as_ref()[..old.size().min(new.size())].iter().all(|&byte| byte == 1));
        }
        assert_eq!(block.addr().get() % new.align(), 0);
        old = new;
    }
    assert_all_returned(memory);
}

#[test]
fn a_block_that_shrinks_to_a_larger_alignment_is_freed_with_its_usable_size() {
    let memory = smp(4 * MIB);
    for (old, new) in [(100, layout(96, 32)), (890, layout(512, 512)), (3000, layout(2560, 512))] {
        let old = layout(old, 8);
        for block in Vec::from_iter((0..16).map(|_| memory.allocate(old).unwrap())) {
            // SAFETY: the block is live with layout `old`, and then with any size up to its length.
            unsafe {
                let block = memory.shrink(block.cast(), old, new).unwrap();
                memory.deallocate(block.cast(), layout(block.len(), new.align()));
            }
        }
    }
    assert_all_returned(memory);
}
