//! The blocks that a profile follows: a hash table by address, with linear probing.
//!
//! No vacant entry lies between a block and its home, so a search ends at the first one. A removal
//! keeps that true by shifting entries back; tombstones would slow a long-running program down.
#![forbid(unsafe_code)]

#[derive(Clone, Copy)]
pub(super) struct Block {
    /// 0 in a vacant entry.
    pub(super) address: usize,
    /// What its site was charged.
    pub(super) bytes: isize,
    pub(super) site: u16,
}

const VACANT: Block = Block { address: 0, bytes: 0, site: 0 };

pub(super) struct Blocks<const N: usize> {
    entries: [Block; N],
    len: usize,
}

impl<const N: usize> Blocks<N> {
    pub(super) const fn new() -> Self {
        const { assert!(N > 0 && N <= u32::MAX as usize, "a profile has 1 to 2^32 - 1 blocks") };
        Self { entries: [VACANT; N], len: 0 }
    }

    /// Scales rather than divides, since a Cortex-M0 has no division.
    fn home(address: usize) -> usize {
        let folded = (address as u64 >> 3 ^ address as u64 >> 35) as u32;
        ((u64::from(folded.wrapping_mul(0x9e37_79b9)) * N as u64) >> 32) as usize
    }

    /// Every index once, going round from `first`.
    fn probe(first: usize) -> impl Iterator<Item = usize> {
        (first..N).chain(0..first)
    }

    /// The entry of `address`, or else the vacant one where it belongs, if there is one.
    fn search(&self, address: usize) -> Option<usize> {
        Self::probe(Self::home(address)).find(|&i| [address, 0].contains(&self.entries[i].address))
    }

    /// Adds a block whose address is not in the table. Says whether there was room.
    pub(super) fn insert(&mut self, block: Block) -> bool {
        if self.len == N {
            return false;
        }
        let Some(index) = self.search(block.address) else { return false };
        self.entries[index] = block;
        self.len += 1;
        true
    }

    pub(super) fn remove(&mut self, address: usize) -> Option<Block> {
        let mut hole = self.search(address).filter(|&i| self.entries[i].address != 0)?;
        let removed = core::mem::replace(&mut self.entries[hole], VACANT);
        self.len -= 1;
        let steps = |from: usize, to: usize| if to >= from { to - from } else { to + N - from };
        // Each shift brings an entry nearer to its home, and the hole ends the walk at the latest.
        let mut index = hole;
        loop {
            index = if index + 1 == N { 0 } else { index + 1 };
            let entry = self.entries[index];
            if entry.address == 0 {
                return Some(removed);
            }
            if steps(Self::home(entry.address), index) >= steps(hole, index) {
                self.entries.swap(hole, index);
                hole = index;
            }
        }
    }
}
