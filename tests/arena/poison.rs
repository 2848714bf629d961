//! With the `poison` feature, a write after free is reported and does no harm.

use std::cell::RefCell;

use framewright::arena::Arena;
use framewright::{Misuse, MisuseKind};

use crate::ram::{KIB, Ram, bytes, give, offset, paint, take};

thread_local!(static HEARD: RefCell<Vec<Misuse>> = const { RefCell::new(Vec::new()) });

fn listening(ram: &mut Ram) -> Arena<'_> {
    let mut arena = ram.arena();
    arena.on_misuse(|misuse| HEARD.with_borrow_mut(|heard| heard.push(misuse)));
    arena
}

/// The addresses of the writes after free that were reported since the last call.
fn heard() -> Vec<usize> {
    let heard = HEARD.take();
    assert!(heard.iter().all(|misuse| misuse.kind == MisuseKind::WriteAfterFree));
    heard.iter().map(|misuse| misuse.address as usize).collect()
}

#[test]
fn a_write_to_freed_memory_is_reported_when_it_is_handed_out_again() {
    let mut ram = Ram::new(4 * KIB);
    let mut arena = listening(&mut ram);
    let [gone, _] = [100; 2].map(|size| take(&mut arena, size));
    paint(gone, 100, 1);
    give(&mut arena, gone, 100);
    arena.validate().unwrap();
    paint(offset(gone, 50), 1, 0);
    assert_eq!(arena.validate().unwrap_err().address, gone.addr().get() as u64);
    assert_eq!(take(&mut arena, 100), gone);
    assert_eq!((heard(), arena.stats().misuses), (vec![gone.addr().get() + 50], 1));
}

#[test]
fn a_write_past_a_shrunk_block_is_reported_when_it_grows_back() {
    let mut ram = Ram::new(4 * KIB);
    let mut arena = listening(&mut ram);
    let block = take(&mut arena, 200);
    paint(block, 200, 1);
    // SAFETY: the block is live.
    unsafe { arena.resize_in_place(block, bytes(200), 40) }.unwrap();
    paint(offset(block, 199), 1, 0);
    // SAFETY: the block is live.
    unsafe { arena.resize_in_place(block, bytes(40), 200) }.unwrap();
    assert_eq!(heard(), [block.addr().get() + 199]);
}

#[test]
fn overwritten_links_are_reported_and_repaired_wherever_they_are_on_their_list() {
    let writes = [(0, 8, 0), (0, 4, 0xff), (4, 4, 0), (4, 1, 0x55)];
    for (victim, (at, len, value)) in (0..3).flat_map(|victim| writes.map(|it| (victim, it))) {
        for by_merging in [false, true] {
            let mut ram = Ram::new(4 * KIB);
            let mut arena = listening(&mut ram);
            let pairs = [(); 3].map(|()| [48; 2].map(|size| take(&mut arena, size)));
            for (index, [gone, _]) in pairs.into_iter().enumerate() {
                give(&mut arena, gone, 48);
                if index == victim {
                    // SAFETY: the bytes are in a range that this test owns.
                    unsafe { gone.add(at).write_bytes(value, len) };
                }
            }
            for [_, neighbour] in pairs {
                if by_merging {
                    give(&mut arena, neighbour, 48);
                } else {
                    let block = take(&mut arena, 48);
                    assert!(pairs.iter().any(|pair| pair[0] == block));
                }
            }
            assert_eq!(heard(), [pairs[victim][0].addr().get()]);
            arena.validate().unwrap();
        }
    }
}
