//! Live blocks in groups, in a table of fixed size.
#![forbid(unsafe_code)]

use core::fmt;

use super::{Block, Inspect, Origin, Since};
use crate::Bytes;
use crate::base::hint::MAY_BE_BOARD;
use crate::base::origin::format_by_display;

const GROUPS: usize = if MAY_BE_BOARD { 8 } else { 16 };

/// The live blocks of one site, or of one task, in one heap or cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Leak {
    /// As [`Block::owner`].
    pub owner: &'static str,
    /// That of one of them. In a group by site, it has a task only if they all have that one.
    pub origin: Origin,
    /// The sum of their sizes.
    pub bytes: Bytes,
    /// How many there are.
    pub blocks: u64,
}

impl Leak {
    fn none() -> Self {
        Self { owner: "", origin: Origin::unknown(), bytes: Bytes::new(0), blocks: 0 }
    }
}

/// What is still live of all that was allocated since a mark. `Display` gives a line for each group.
///
/// It has 16 groups, or 8 on a board. Any with more than that share of the bytes is among them, and its figures are exact.
#[derive(Clone, Debug)]
#[must_use]
pub struct Leaks {
    groups: [Leak; GROUPS],
    len: usize,
    by_task: bool,
    others: Leak,
    is_whole: bool,
}

impl Leaks {
    /// The first walk finds the groups that may be large, as Misra and Gries do. The second counts them.
    pub(super) fn of(heap: &(impl Inspect + ?Sized), by_task: bool) -> Self {
        let mut leaks = Self {
            groups: [Leak::none(); GROUPS],
            len: 0,
            by_task,
            others: Leak::none(),
            is_whole: true,
        };
        _ = heap.walk(Since::Mark, &mut |block| leaks.nominate(block));
        leaks.groups.iter_mut().for_each(|group| (group.bytes, group.blocks) = (Bytes::new(0), 0));
        leaks.is_whole = heap.walk(Since::Mark, &mut |block| leaks.count(block)).is_ok();
        leaks.keep(|group| group.blocks != 0);
        // The standard sort would cost a board several KiB.
        for place in 0..leaks.len {
            let largest = (place..leaks.len).max_by_key(|&it| leaks.groups[it].bytes);
            leaks.groups.swap(place, largest.unwrap_or(place));
        }
        leaks
    }

    /// The block's group, which is made if there is room.
    fn group(&mut self, &Block { owner, allocated: origin, .. }: &Block) -> Option<&mut Leak> {
        let is_alike = |it: &Leak| {
            it.owner == owner
                && if self.by_task {
                    it.origin.task == origin.task
                } else {
                    it.origin.calls().eq(origin.calls())
                }
        };
        let index = self.groups().iter().position(is_alike).unwrap_or(self.len);
        let group = self.groups.get_mut(index)?;
        if index == self.len {
            (*group, self.len) = (Leak { owner, origin, ..Leak::none() }, index + 1);
        }
        Some(group)
    }

    fn nominate(&mut self, block: Block) {
        let mut size = block.size;
        if self.group(&block).is_none() {
            let least = self.groups.iter().map(|group| group.bytes).fold(size, Bytes::min);
            self.groups.iter_mut().for_each(|group| group.bytes = group.bytes - least);
            self.keep(|group| group.bytes.get() != 0);
            size = size - least;
        }
        if let Some(group) = self.group(&block) {
            group.bytes = group.bytes + size;
        }
    }

    fn count(&mut self, block: Block) {
        let group = match self.group(&block) {
            Some(group) => group,
            None => &mut self.others,
        };
        (group.bytes, group.blocks) = (group.bytes + block.size, group.blocks + 1);
        if group.origin.task != block.allocated.task {
            group.origin.task = 0;
        }
    }

    fn keep(&mut self, is_kept: impl Fn(&Leak) -> bool) {
        for index in (0..self.len).rev() {
            if !is_kept(&self.groups[index]) {
                self.len -= 1;
                self.groups.swap(index, self.len);
            }
        }
    }

    /// The groups, the largest first. Takes constant time, in any context.
    #[must_use]
    pub fn groups(&self) -> &[Leak] {
        &self.groups[..self.len]
    }

    /// The bytes of all the blocks, in a group or not. Takes constant time, in any context.
    #[must_use]
    pub fn bytes(&self) -> Bytes {
        self.groups().iter().fold(self.others.bytes, |sum, group| sum + group.bytes)
    }
}

impl fmt::Display for Leaks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes from since the mark are live", self.bytes().get())?;
        for Leak { owner, origin, bytes, blocks } in self.groups() {
            let unit = if *blocks == 1 { "block" } else { "blocks" };
            let which = if self.by_task { "one of them allocated" } else { "allocated" };
            write!(f, "\n  {} bytes in {blocks} {unit} ({owner}), {which} {origin}", bytes.get())?;
        }
        if let Leak { bytes, blocks: blocks @ 1.., .. } = self.others {
            write!(f, "\n  {} bytes in {blocks} blocks of smaller groups", bytes.get())?;
        }
        if self.is_whole {
            Ok(())
        } else {
            f.write_str("\n  and any that an overwritten header hides")
        }
    }
}

format_by_display!(Leaks);
