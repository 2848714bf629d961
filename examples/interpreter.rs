//! A small stack language whose heap is a sweepable pool on 16 KiB of 256-byte frames.
//!
//! `cargo run --example interpreter` runs a program that keeps one ring of pairs and makes 10,000
//! more as garbage. Counting references would free none of them. Give another program as the
//! argument: `cargo run --example interpreter -- "1 2 pair dup head print tail print"`.
//!
//! | word | stack before | after |
//! |---|---|---|
//! | a number | | the number |
//! | `dup`, `over` | `a`, `a b` | `a a`, `a b a` |
//! | `drop`, `swap` | `a`, `a b` | nothing, `b a` |
//! | `add` | `a b` | their sum |
//! | `pair` | `head tail` | a new pair |
//! | `head`, `tail` | a pair | that field |
//! | `link` | `pair value` | nothing; the pair's tail is now the value |
//! | `print` | a value | nothing |
//! | `repeat` ... `end` | a count | what running the words that many times leaves |

use std::error::Error;
use std::process::ExitCode;

use framewright::map::Region;
use framewright::platform::{Local, SingleCore};
use framewright::sweep::{Handle, Pool};
use framewright::{Config, Frames};
use framewright::{KIB, PhysRange};

type Board = Local<SingleCore>;
type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const RINGS: &str = "
    20 0 pair  dup 22 swap pair  over swap link
    10000 repeat
        1 0 pair  dup 2 swap pair  link
    end
    dup dup tail head  swap tail tail head  add print
";

#[derive(Clone, Copy)]
enum Value {
    Number(i32),
    Pair(Handle<Pair>),
}

struct Pair {
    head: Value,
    tail: Value,
}

struct Interpreter<'a> {
    heap: Pool<'a, Pair, Board>,
    /// The only roots.
    stack: Vec<Value>,
    printed: Vec<String>,
    collections: usize,
}

impl Interpreter<'_> {
    fn run(&mut self, mut words: &[&str]) -> Outcome {
        while let [word, rest @ ..] = words {
            words = rest;
            if *word == "repeat" {
                let end = matching_end(words).ok_or("`repeat` has no `end`")?;
                for _ in 0..self.pop_number()? {
                    self.run(&words[..end])?;
                }
                words = &words[end + 1..];
            } else {
                self.step(word).map_err(|error| format!("at `{word}`: {error}"))?;
            }
        }
        Ok(())
    }

    fn step(&mut self, word: &str) -> Outcome {
        let result = match word {
            "dup" => self.peek(0)?,
            "over" => self.peek(1)?,
            "drop" => return self.pop().map(drop),
            "swap" => {
                let (top, below) = (self.pop()?, self.pop()?);
                self.stack.push(top);
                below
            }
            "add" => Value::Number(self.pop_number()?.wrapping_add(self.pop_number()?)),
            "pair" => self.new_pair()?,
            "head" => self.pop_pair()?.head,
            "tail" => self.pop_pair()?.tail,
            "link" => {
                let value = self.pop()?;
                self.pop_pair()?.tail = value;
                return Ok(());
            }
            "print" => {
                let text = match self.pop()? {
                    Value::Number(number) => number.to_string(),
                    Value::Pair(pair) => format!("pair at {:#x}", pair.addr()),
                };
                self.printed.push(text);
                return Ok(());
            }
            _ => Value::Number(word.parse().map_err(|_| "not a word or a 32-bit number")?),
        };
        self.stack.push(result);
        Ok(())
    }

    /// The fields stay on the stack until the pair exists, so a collection here keeps them.
    fn new_pair(&mut self) -> Outcome<Value> {
        let pair = Pair { head: self.peek(1)?, tail: self.peek(0)? };
        if self.heap.wants_collection() {
            self.collect();
        }
        let handle = self.heap.alloc(pair).or_else(|full| {
            self.collect();
            self.heap.alloc(full.into_inner())
        })?;
        self.stack.truncate(self.stack.len() - 2);
        Ok(Value::Pair(handle))
    }

    /// Marks what the stack reaches, and leaves the sweeping to later allocations.
    fn collect(&mut self) {
        let mut pending = self.stack.clone();
        while let Some(value) = pending.pop() {
            if let Value::Pair(handle) = value
                && self.heap.mark(handle)
                && let Some(pair) = self.heap.get(handle)
            {
                pending.extend([pair.head, pair.tail]);
            }
        }
        self.heap.start_sweep();
        self.collections += 1;
    }

    fn peek(&self, depth: usize) -> Outcome<Value> {
        Ok(*self.stack.iter().nth_back(depth).ok_or("too few values on the stack")?)
    }

    fn pop(&mut self) -> Outcome<Value> {
        Ok(self.stack.pop().ok_or("too few values on the stack")?)
    }

    fn pop_number(&mut self) -> Outcome<i32> {
        let Value::Number(number) = self.pop()? else { return Err("expected a number".into()) };
        Ok(number)
    }

    fn pop_pair(&mut self) -> Outcome<&mut Pair> {
        let Value::Pair(handle) = self.pop()? else { return Err("expected a pair".into()) };
        Ok(self.heap.get_mut(handle).expect("the stack is a root, so its pairs are live"))
    }
}

fn matching_end(words: &[&str]) -> Option<usize> {
    let mut depth = 1;
    words.iter().position(|&word| {
        depth += i32::from(word == "repeat") - i32::from(word == "end");
        depth == 0
    })
}

/// Runs `program`, and returns what it printed followed by the state of the heap.
fn interpret(program: &str) -> Outcome<Vec<String>> {
    #[repr(align(256))]
    struct Ram([u8; 16 * 1024]);

    let mut ram = Ram([0; 16 * 1024]);
    let frames = Frames::<Board>::new();
    let mut map = [Region::usable(PhysRange::at(0, 16 * KIB))];
    // SAFETY: nothing else uses `ram`, which outlives the allocator.
    unsafe { frames.init(&mut map, Config::new(ram.0.as_mut_ptr())) }?;
    let mut heap = Pool::new(&frames);
    heap.set_threshold(4 * KIB);

    let mut machine = Interpreter { heap, stack: Vec::new(), printed: Vec::new(), collections: 0 };
    machine.run(&program.split_whitespace().collect::<Vec<_>>())?;
    machine.collect();
    machine.heap.sweep_some(usize::MAX);
    let summary = format!("{} collections; {}", machine.collections, machine.heap.stats());
    machine.printed.push(summary);
    Ok(machine.printed)
}

fn main() -> ExitCode {
    match interpret(std::env::args().nth(1).as_deref().unwrap_or(RINGS)) {
        Ok(lines) => {
            println!("{}", lines.join("\n"));
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

#[test]
fn garbage_rings_are_collected_and_the_live_ring_is_kept() {
    let lines = interpret(RINGS).unwrap();
    assert_eq!(lines[0], "42");
    assert!(lines[1].contains("; 2 of "), "{}", lines[1]);
}

#[test]
fn a_list_that_outgrows_the_memory_is_an_error() {
    let error = interpret("0 10000 repeat 1 swap pair end").unwrap_err();
    assert!(error.to_string().starts_with("at `pair`: the pool is full"), "{error}");
}
