//! Signals by name.

/// Linux's, from 0.
const NAMES: &str = "NULL HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD \
                     CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
const LAST: i32 = 64;

/// Reads `SIGUSR1`, `usr1` or `10`.
pub fn signal_number(text: &str) -> Option<i32> {
    let text = text.to_ascii_uppercase();
    let name = text.strip_prefix("SIG").unwrap_or(&text);
    let named = (0..).zip(NAMES.split(' ')).find(|(_, known)| *known == name);
    named.map(|(number, _)| number).or(crate::digits(&text).filter(|number| *number <= LAST))
}
