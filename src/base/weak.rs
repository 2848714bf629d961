//! Symbols that a program may lack, which Rust can name only in assembly.

/// Declares `$table`, with the address of each of some symbols of a board's program, or 0 if it has none of that name.
#[doc(hidden)]
#[macro_export]
macro_rules! weak_addresses {
    ($table:ident: $type:ty = $($symbol:ident),*) => {
        mod $table {
            ::core::arch::global_asm!(
                concat!(".pushsection .rodata.", stringify!($table), ", \"a\""),
                concat!(".balign 4\n.weak ", stringify!($table), "\n", stringify!($table), ":"),
                $(concat!(".weak ", stringify!($symbol), "\n.word ", stringify!($symbol)),)*
                ".popsection",
            );
        }
        unsafe extern "C" {
            safe static $table: [$type; [$(stringify!($symbol)),*].len()];
        }
    };
}
