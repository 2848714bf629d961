//! The way home for a chunk that one CPU frees and another CPU's arena owns.
//!
//! Such chunks gather in the freeing CPU's outbox, and go a batch at a time to their arena's inbox, which
//! the owner empties at its next request. So an arena stays in its owner's processor cache. Locks are taken
//! in that order: outbox, inbox, arena.
#![forbid(unsafe_code)]

use super::span::SpanChunk;
use crate::platform::Platform;
use crate::sync::Ordering::Relaxed;
use crate::sync::{AtomicU8, Lock, Magazine};

/// The most chunks in an outbox, and in an inbox.
pub(super) const OUTBOX: usize = 32;
pub(super) const INBOX: usize = 2 * OUTBOX;

/// A chunk, and the index of the arena that it belongs to.
#[derive(Clone, Copy)]
pub(super) struct Homebound {
    pub(super) chunk: SpanChunk,
    pub(super) arena: usize,
}

struct Mailbox {
    entries: Magazine<Homebound>,
    /// The sum of their sizes.
    bytes: usize,
}

impl Mailbox {
    fn clear(&mut self) {
        self.entries.remove_oldest(INBOX);
        self.bytes = 0;
    }
}

pub(super) struct Outbox<P>(Lock<Mailbox, P>);

impl<P: Platform> Outbox<P> {
    pub(super) fn new(entries: Magazine<Homebound>) -> Self {
        Self(Lock::new(Mailbox { entries, bytes: 0 }))
    }

    pub(super) fn bytes(&self) -> usize {
        self.0.with_own(|outbox| outbox.bytes)
    }

    /// Adds a chunk. If the outbox is then full or has over `limit` bytes, or if there is no chunk to add,
    /// it is emptied: `deliver` gets the chunks of each arena as one batch, under the outbox's lock.
    #[inline(always)]
    pub(super) fn send(
        &self,
        entry: Option<Homebound>,
        limit: usize,
        deliver: impl FnMut(&[Homebound]),
    ) {
        self.0.with_own(|outbox| {
            // An outbox is emptied as soon as it is full, so there is room.
            if let Some(entry) = entry.filter(|&entry| outbox.entries.push(entry)) {
                outbox.bytes += entry.chunk.bytes();
                if !outbox.entries.is_full() && outbox.bytes <= limit {
                    return;
                }
            }
            let entries = outbox.entries.entries_mut();
            entries.sort_unstable_by_key(|entry| entry.arena);
            entries.chunk_by(|one, next| one.arena == next.arena).for_each(deliver);
            outbox.clear();
        });
    }
}

pub(super) struct Inbox<P> {
    mailbox: Lock<Mailbox, P>,
    /// Changes under the lock. Read without it, it is only a hint.
    has_mail: AtomicU8,
}

impl<P: Platform> Inbox<P> {
    pub(super) fn new(entries: Magazine<Homebound>) -> Self {
        Self { mailbox: Lock::new(Mailbox { entries, bytes: 0 }), has_mail: AtomicU8::new(0) }
    }

    pub(super) fn bytes(&self) -> usize {
        self.mailbox.with(|inbox| inbox.bytes)
    }

    #[inline(always)]
    pub(super) fn has_mail(&self) -> bool {
        self.has_mail.load(Relaxed) != 0
    }

    /// Adds all of a batch, or none if the inbox would overflow or have over `limit` bytes. A batch of more
    /// than half of that is refused without taking the lock: it has too few chunks to be worth the detour.
    pub(super) fn post(&self, batch: &[Homebound], limit: usize) -> bool {
        let more: usize = batch.iter().map(|entry| entry.chunk.bytes()).sum();
        more <= limit / 2
            && self.mailbox.with(|Mailbox { entries, bytes }| {
                let fits =
                    entries.len() + batch.len() <= entries.capacity() && *bytes + more <= limit;
                if fits {
                    entries.fill(batch.len(), |index| batch[index]);
                    *bytes += more;
                    self.has_mail.store(1, Relaxed);
                }
                fits
            })
    }

    /// Gives all its chunks to `receive`, under the inbox's lock.
    #[inline(always)]
    pub(super) fn empty(&self, receive: impl FnOnce(&[Homebound])) {
        self.mailbox.with(|inbox| {
            receive(inbox.entries.entries());
            inbox.clear();
            self.has_mail.store(0, Relaxed);
        });
    }
}
