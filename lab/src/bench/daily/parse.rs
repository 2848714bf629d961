//! `parse`: `serde_json` reads a document into a tree of ordinary collections, which is then dropped.

use std::alloc::Layout;
use std::cell::RefCell;
use std::fmt;
use std::hint::black_box;
use std::ptr::NonNull;

use allocator_api2::alloc::{AllocError, Allocator};
use allocator_api2::vec::Vec as VecIn;
use fastrand::Rng;
use serde_core::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Value, json};

use super::SEED;
use crate::bench::heap::Heap;
use crate::bench::timing::{Lane, Outcome, Stop, time};

/// Records that a run parses, in as many passes over the document as that takes.
const RECORDS_IN_A_RUN: u32 = 10_000;

/// The heap under test, as the allocator of collections.
struct Client<'h>(RefCell<&'h mut dyn Heap>);

// SAFETY: blocks come from one heap, fit their layout, and stay valid until they are given back.
unsafe impl Allocator for Client<'_> {
    #[inline]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        let block = (layout.size() > 0).then(|| self.0.borrow_mut().alloc(layout)).flatten();
        Ok(NonNull::slice_from_raw_parts(block.ok_or(AllocError)?, layout.size()))
    }

    #[inline]
    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the block is from this heap, has that layout, and is not used again.
        unsafe { self.0.borrow_mut().free(block, layout) }
    }

    #[inline]
    unsafe fn grow(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        if old.align() != new.align() {
            return Err(AllocError);
        }
        // SAFETY: the block is the caller's, who uses only the result if there is one, and the alignments are the same.
        let block = unsafe { self.0.borrow_mut().resize(block, old, new) };
        Ok(NonNull::slice_from_raw_parts(block.ok_or(AllocError)?, new.size()))
    }
}

#[cfg_attr(not(test), expect(dead_code, reason = "the tree is only built and dropped"))]
enum Node<A: Allocator> {
    Number(u64),
    Text(VecIn<u8, A>),
    List(VecIn<Self, A>),
    Object(VecIn<(Self, Self), A>),
}

/// Builds a [`Node`] in this allocator.
#[derive(Clone, Copy)]
struct Builder<A>(A);

impl<'de, A: Allocator + Copy> DeserializeSeed<'de> for Builder<A> {
    type Value = Node<A>;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Node<A>, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de, A: Allocator + Copy> Visitor<'de> for Builder<A> {
    type Value = Node<A>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a whole number, a string, a list or an object")
    }

    fn visit_u64<E>(self, number: u64) -> Result<Node<A>, E> {
        Ok(Node::Number(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Node<A>, E> {
        Ok(Node::Text(allocator_api2::SliceExt::to_vec_in(text.as_bytes(), self.0)))
    }

    fn visit_seq<S: SeqAccess<'de>>(self, mut source: S) -> Result<Node<A>, S::Error> {
        let mut items = VecIn::new_in(self.0);
        while let Some(item) = source.next_element_seed(self)? {
            items.push(item);
        }
        Ok(Node::List(items))
    }

    fn visit_map<M: MapAccess<'de>>(self, mut source: M) -> Result<Node<A>, M::Error> {
        let mut entries = VecIn::new_in(self.0);
        while let Some(entry) = source.next_entry_seed(self, self)? {
            entries.push(entry);
        }
        Ok(Node::Object(entries))
    }
}

fn parse<A: Allocator + Copy>(text: &str, allocator: A) -> serde_json::Result<Node<A>> {
    Builder(allocator).deserialize(&mut serde_json::Deserializer::from_str(text))
}

/// A list of records, each like the description of a process.
pub struct Document {
    text: String,
    records: u32,
}

impl Document {
    pub fn new(records: u32) -> Self {
        fn words(rng: &mut Rng, most: usize, longest: usize) -> Vec<String> {
            let count = rng.usize(1..=most);
            let word = |_| (0..rng.usize(2..=longest)).map(|_| rng.lowercase()).collect();
            (0..count).map(word).collect()
        }
        let mut rng = Rng::with_seed(SEED);
        let record = |id| {
            let file = |path| json!({ "path": path, "offset": id });
            let files: Vec<Value> = words(&mut rng, 5, 60).into_iter().map(file).collect();
            json!({
                "id": id,
                "name": words(&mut rng, 3, 10).join("-"),
                "arguments": words(&mut rng, 8, 24),
                "groups": Vec::from_iter(0..rng.u32(..12)),
                "files": files,
            })
        };
        Self { text: Value::from_iter((0..records).map(record)).to_string(), records }
    }

    /// The time for one record.
    pub fn play(heap: &mut dyn Heap, this: &Self, lane: Lane<'_>) -> Outcome {
        let client = lane.ready(Client(RefCell::new(heap)));
        let passes = RECORDS_IN_A_RUN.div_ceil(this.records);
        time((passes * this.records) as usize, || {
            (0..passes).try_for_each(|_| {
                drop(black_box(parse(&this.text, &client).map_err(Stop::broken)?));
                lane.deadline.check()
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::heap::peers::Mimalloc;

    fn value<A: Allocator>(node: &Node<A>) -> Value {
        match node {
            Node::Number(number) => (*number).into(),
            Node::Text(text) => str::from_utf8(text).unwrap().into(),
            Node::List(items) => items.iter().map(value).collect(),
            Node::Object(entries) => {
                let name = |key| value(key).as_str().unwrap().to_owned();
                entries.iter().map(|(key, item)| (name(key), value(item))).collect()
            }
        }
    }

    #[test]
    fn the_tree_holds_the_whole_document() {
        let (document, mut heap) = (Document::new(20), Mimalloc);
        let client = Client(RefCell::new(&mut heap));
        assert_eq!(value(&parse(&document.text, &client).unwrap()).to_string(), document.text);
    }
}
