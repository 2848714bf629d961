//! Turns 64 state bytes into a bitmap, while other CPUs may be storing to them.
//!
//! Frees write single bytes, and a sweep reads eight at once. Processors define that: each byte of the word is
//! some value that the byte has had. Rust's memory model does not, so the word is loaded in assembly. Loom, the
//! sanitizers and Miri cannot see into assembly, so they get byte loads, as do other architectures.

use core::sync::atomic::Ordering;

use super::AtomicU8;

/// Bit `i` is the top bit of byte `i`. `bytes` must start at a multiple of 8.
///
/// Each byte is read with `Acquire`, which pairs with the `Release` store of a free.
#[inline]
pub(crate) fn high_bits(bytes: &[AtomicU8; 64]) -> u64 {
    debug_assert!(bytes.as_ptr().addr().is_multiple_of(8));
    read::<false>(bytes)
}

/// How many bits [`high_bits`] would set, at about half the cost.
#[inline]
pub(crate) fn count_high_bits(bytes: &[AtomicU8; 64]) -> usize {
    debug_assert!(bytes.as_ptr().addr().is_multiple_of(8));
    read::<true>(bytes) as usize
}

#[cfg(all(
    any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "riscv64"),
    target_pointer_width = "64",
    target_endian = "little",
    not(any(loom, sanitized, miri))
))]
#[inline]
fn read<const COUNT: bool>(bytes: &[AtomicU8; 64]) -> u64 {
    const LOWS: u64 = 0x0101_0101_0101_0101;

    /// The top bits of the eight bytes from `AT`: each in its place in the bitmap, or to `COUNT` them, at the
    /// bottom of its byte.
    #[inline]
    fn eight<const AT: usize, const COUNT: bool>(bytes: &[AtomicU8; 64]) -> u64 {
        let word: u64;
        macro_rules! load {
            ($instruction:literal) => {
                // SAFETY: it only reads eight of the 64 bytes, which the reference keeps alive, and the
                // processor reads each as an atomic load of that byte would.
                unsafe {
                    core::arch::asm!(
                        $instruction, out(reg) word, in(reg) bytes.as_ptr(), const AT,
                        options(nostack, readonly, preserves_flags),
                    )
                }
            };
        }
        #[cfg(target_arch = "x86_64")]
        load!("mov {0}, qword ptr [{1} + {2}]");
        #[cfg(target_arch = "aarch64")]
        load!("ldr {0}, [{1}, #{2}]");
        #[cfg(target_arch = "riscv64")]
        load!("ld {0}, {2}({1})");
        if COUNT {
            return word >> 7 & LOWS;
        }
        // The product moves bit `8i + 7` to bit `56 + i`. No two of its terms meet, so nothing carries.
        (word & 0x8080_8080_8080_8080).wrapping_mul(0x0002_0408_1020_4081) >> 56 << AT
    }

    let join = |one: u64, other| if COUNT { one + other } else { one | other };
    macro_rules! eights {
        ($($at:literal)*) => {{
            let mut all = 0;
            $(all = join(all, eight::<$at, COUNT>(bytes));)*
            all
        }};
    }
    let all = eights!(0 8 16 24 32 40 48 56);
    core::sync::atomic::fence(Ordering::Acquire);
    if COUNT { all.wrapping_mul(LOWS) >> 56 } else { all }
}

#[cfg(not(all(
    any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "riscv64"),
    target_pointer_width = "64",
    target_endian = "little",
    not(any(loom, sanitized, miri))
)))]
fn read<const COUNT: bool>(bytes: &[AtomicU8; 64]) -> u64 {
    let bits = bytes
        .iter()
        .rev()
        .fold(0, |bits, byte| bits << 1 | u64::from(byte.load(Ordering::Acquire) >> 7));
    if COUNT { bits.count_ones().into() } else { bits }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::{AtomicU8, count_high_bits, high_bits};

    #[test]
    fn each_bit_is_the_top_bit_of_its_byte() {
        #[repr(align(8))]
        struct Aligned([AtomicU8; 64]);

        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let wanted = random.u64(..);
            let byte = |it| AtomicU8::new(u8::from(wanted >> it & 1 == 1) << 7 | random.u8(..128));
            let bytes = Aligned(core::array::from_fn(byte));
            assert_eq!(high_bits(&bytes.0), wanted);
            assert_eq!(count_high_bits(&bytes.0), wanted.count_ones() as usize);
        }
    }
}
