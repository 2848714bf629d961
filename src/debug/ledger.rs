//! The live blocks and the quarantine of one heap or cache. All of it is under one lock, and each step takes constant time.
//!
//! Live blocks are linked in the order of their allocation, so a mark is a place in that list. Freed ones wait in one of
//! several queues, by the site that allocated them, and the longest queue gives way first. So a busy loop pushes out its
//! own blocks, and not the one that something else has just freed.
//!
//! A header's links are followed only if it is sound.

use core::cell::Cell;
use core::ptr::NonNull;

use super::Stamp;
use super::header::{FRONT, Header, REAR, Word};

pub(crate) const QUEUES: usize = 8;
/// With room enough, a block stays for at least this many frees.
const QUEUE_LENGTH: usize = 1024;

type Link = Option<Header>;
/// A block that has left its queue. The error is a header that was not sound.
pub(super) type Taken = Result<Header, Header>;

fn address(link: Link) -> usize {
    link.map_or(0, Header::address)
}

#[derive(Clone, Copy)]
struct Queue {
    oldest: Link,
    newest: Link,
    len: usize,
    bytes: usize,
}

impl Queue {
    const EMPTY: Self = Self { oldest: None, newest: None, len: 0, bytes: 0 };
}

/// Where a walk is. A block that is freed moves on the walks that are at it.
#[derive(Default)]
pub(super) struct Walk {
    pub(super) next: Cell<Link>,
    other: Cell<Option<NonNull<Walk>>>,
}

pub(crate) struct Ledger {
    newest: Link,
    /// The newest block from before the mark.
    pub(super) mark: Link,
    walks: Option<NonNull<Walk>>,
    queues: [Queue; QUEUES],
    /// Of the blocks in quarantine, with their red zones.
    held: usize,
    /// Of the live blocks, without.
    pub(super) used: usize,
}

// SAFETY: it owns the headers that it links, and reaches a walk only under the lock that the walk's owner takes too.
unsafe impl Send for Ledger {}

impl Ledger {
    pub(crate) const EMPTY: Self = Self {
        newest: None,
        mark: None,
        walks: None,
        queues: [Queue::EMPTY; QUEUES],
        held: 0,
        used: 0,
    };

    /// The bytes in live blocks, as they were asked for.
    pub(crate) fn used(&self) -> usize {
        self.used
    }

    /// How many blocks are in quarantine.
    pub(crate) fn waiting(&self) -> usize {
        self.queues.iter().map(|queue| queue.len).sum()
    }

    pub(super) fn set_mark(&mut self) {
        self.mark = self.newest;
    }

    pub(super) fn is_newest(&self, header: Header) -> bool {
        self.newest == Some(header)
    }

    /// Takes a header that was just written.
    #[inline(always)]
    pub(super) fn enter(&mut self, header: Header) {
        header.replace(Word::Older, 0, address(self.newest));
        if let Some(older) = self.newest.replace(header) {
            older.replace(Word::Newer, 0, header.address());
        }
        self.used += header.block().len();
    }

    /// # Safety
    ///
    /// The header is sound, and is one of this ledger's live ones.
    #[inline(always)]
    pub(super) unsafe fn leave(&mut self, header: Header, freed: Stamp) {
        // SAFETY: its links lead to live blocks.
        let [older, newer] =
            [Word::Older, Word::Newer].map(|link| unsafe { Header::at(header.get(link)) });
        older.inspect(|older| older.replace(Word::Newer, header.address(), address(newer)));
        match newer {
            Some(newer) => newer.replace(Word::Older, header.address(), address(older)),
            None => self.newest = older,
        }
        if self.mark == Some(header) {
            self.mark = older;
        }
        self.walks()
            .filter(|walk| walk.next.get() == Some(header))
            .for_each(|walk| walk.next.set(older));
        header.set_freed(freed);
        header.set(Word::Newer, 0);
        self.used -= header.block().len();
    }

    fn walks(&self) -> impl Iterator<Item = &Walk> {
        // SAFETY: a walk stays until `end_walk`.
        let follow = |link: Option<NonNull<Walk>>| link.map(|walk| unsafe { walk.as_ref() });
        core::iter::successors(follow(self.walks), move |walk| follow(walk.other.get()))
    }

    /// # Safety
    ///
    /// The walk stays where it is until `end_walk`, and is used only under the lock.
    pub(super) unsafe fn begin_walk(&mut self, walk: &Walk) {
        walk.next.set(self.newest);
        walk.other.set(self.walks.replace(walk.into()));
    }

    pub(super) fn end_walk(&mut self, walk: &Walk) {
        if self.walks == Some(walk.into()) {
            self.walks = walk.other.get();
        } else if let Some(newer) = self.walks().find(|it| it.other.get() == Some(walk.into())) {
            newer.other.set(walk.other.get());
        }
    }

    /// What a block counts for in quarantine.
    #[inline(always)]
    pub(super) fn weight(header: Header) -> usize {
        header.block().len() + FRONT + REAR
    }

    /// The queue that a block waits in.
    #[inline]
    pub(super) fn queue_of(header: Header) -> usize {
        usize::from(header.site().0) % QUEUES
    }

    /// Puts a sound header that is on no list in quarantine.
    #[inline(always)]
    pub(super) fn hold(&mut self, header: Header) {
        let (queue, weight) = (&mut self.queues[Self::queue_of(header)], Self::weight(header));
        match queue.newest.replace(header) {
            Some(older) => older.replace(Word::Newer, 0, header.address()),
            None => queue.oldest = Some(header),
        }
        queue.len += 1;
        queue.bytes += weight;
        self.held += weight;
    }

    /// The queue that has to give up a block, now that `latest` has gained one.
    #[inline(always)]
    pub(super) fn overfull(&self, latest: usize, limit: usize) -> Option<usize> {
        if self.queues[latest].len > QUEUE_LENGTH {
            return Some(latest);
        }
        self.is_over(limit).then(|| self.longest())
    }

    #[inline(always)]
    pub(super) fn is_over(&self, limit: usize) -> bool {
        self.held > limit
    }

    pub(super) fn longest(&self) -> usize {
        (0..QUEUES).max_by_key(|&index| self.queues[index].len).unwrap_or(0)
    }

    /// The length of each queue.
    pub(super) fn lengths(&self) -> [usize; QUEUES] {
        self.queues.map(|queue| queue.len)
    }

    /// Gives the caller the oldest block of a queue. If its header is not sound, that is the error, and the blocks behind it
    /// are lost.
    #[inline(always)]
    pub(super) fn take(
        &mut self,
        index: usize,
        is_sound: impl FnOnce(Header) -> bool,
    ) -> Option<Taken> {
        let queue = &mut self.queues[index];
        let header = queue.oldest?;
        if !is_sound(header) {
            self.held -= core::mem::replace(queue, Queue::EMPTY).bytes;
            return Some(Err(header));
        }
        // SAFETY: the link of a sound header leads to the next block of its queue.
        queue.oldest = unsafe { Header::at(header.get(Word::Newer)) };
        queue.newest = queue.oldest.and(queue.newest);
        crate::base::hint::prefetch(address(queue.oldest));
        header.set(Word::Newer, 0);
        let weight = Self::weight(header);
        queue.len -= 1;
        queue.bytes -= weight;
        self.held -= weight;
        Some(Ok(header))
    }
}
