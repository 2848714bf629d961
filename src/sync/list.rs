//! An intrusive doubly linked list: each member carries its own links, so the list needs no memory.
//!
//! A member is named by a handle `H`, such as an index or a pointer, and a [`Nodes`] finds its links.
#![forbid(unsafe_code)]

/// A member's neighbours. They mean nothing while it is on no list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Links<H> {
    pub(crate) next: Option<H>,
    pub(crate) previous: Option<H>,
}

impl<H> Links<H> {
    pub(crate) const NONE: Self = Self { next: None, previous: None };
}

/// Whatever holds the members of a list.
pub(crate) trait Nodes<H> {
    fn links(&mut self, member: H) -> &mut Links<H>;
}

/// The newest member comes first. Every change takes constant time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct List<H> {
    first: Option<H>,
}

impl<H: Copy + PartialEq> List<H> {
    pub(crate) const EMPTY: Self = Self { first: None };

    #[inline]
    pub(crate) fn first(&self) -> Option<H> {
        self.first
    }

    /// `member` is on no list.
    #[inline]
    pub(crate) fn push(&mut self, nodes: &mut impl Nodes<H>, member: H) {
        debug_assert!(self.first != Some(member));
        let next = self.first.replace(member);
        *nodes.links(member) = Links { next, previous: None };
        if let Some(next) = next {
            nodes.links(next).previous = Some(member);
        }
    }

    /// `member` is on this list.
    #[inline]
    pub(crate) fn remove(&mut self, nodes: &mut impl Nodes<H>, member: H) {
        let Links { next, previous } = *nodes.links(member);
        debug_assert!(previous.is_some() || self.first == Some(member));
        match previous {
            Some(previous) => nodes.links(previous).next = next,
            None => self.first = next,
        }
        if let Some(next) = next {
            nodes.links(next).previous = previous;
        }
    }
}
