//! Whether a local peer's region is all anonymous memory, and so maps no device.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

/// Reading the owner's list of mappings takes about as long as this many copies gain by the answer.
const QUESTIONS_BEFORE_READING: u8 = 128;
const YES: u8 = u8::MAX;
const NO: u8 = YES - 1;

/// The answer, or until then the count of questions. Relaxed throughout: threads that race at worst read the list again.
#[derive(Default)]
pub(super) struct Anonymity(AtomicU8);

impl Anonymity {
    /// Says no until it has been asked often enough to find out.
    #[inline]
    pub fn is_proved(&self, process: i32, addresses: Range<u64>) -> bool {
        let next = match self.0.load(Relaxed) {
            known @ (YES | NO) => return known == YES,
            QUESTIONS_BEFORE_READING if is_anonymous(process, addresses) => YES,
            QUESTIONS_BEFORE_READING => NO,
            count => count + 1,
        };
        self.0.store(next, Relaxed);
        next == YES
    }
}

#[cold]
fn is_anonymous(process: i32, addresses: Range<u64>) -> bool {
    File::open(format!("/proc/{process}/maps")).is_ok_and(|list| covers(BufReader::new(list), addresses))
}

/// Whether the anonymous mappings of a list, which is in the order of addresses, have all of these.
fn covers(list: impl BufRead, Range { mut start, end }: Range<u64>) -> bool {
    for line in list.split(b'\n').map_while(Result::ok) {
        let Some((mapping, is_anonymous)) = parse(&String::from_utf8_lossy(&line)) else { break };
        if mapping.end <= start {
            continue;
        }
        if mapping.start > start || !is_anonymous {
            break;
        }
        if mapping.end >= end {
            return true;
        }
        start = mapping.end;
    }
    false
}

/// A line has addresses, rights, an offset, a device, an inode and perhaps a name. The kernel's own mappings have no inode either.
fn parse(line: &str) -> Option<(Range<u64>, bool)> {
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let [start, end] = [start, end].map(|address| u64::from_str_radix(address, 16).ok());
    let is_plain = |name: &str| matches!(name, "[heap]" | "[stack]") || name.starts_with("[anon:");
    Some((start?..end?, fields.nth(3)? == "0" && fields.next().is_none_or(is_plain)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_covered_only_by_anonymous_mappings_without_a_gap() {
        let list = b"1000-2000 r--p 00000000 fe:00 77    /opt/\xff [heap]\n\
            2000-4000 rw-p 00000000 00:00 0     [heap]\n\
            4000-5000 rw-p 00000000 00:00 0 \n\
            5000-6000 rw-p 00000000 00:00 0     [anon:my pool]\n\
            6000-7000 rw-s 00000000 00:05 9     /dev/uio0\n\
            7000-8000 rw-p 00000000 00:00 0     [stack]\n\
            9000-a000 rw-p 00000000 00:00 0 \n\
            a000-b000 r--p 00000000 00:00 0     [vvar]\n";
        let covered = [0x2000..0x6000, 0x3fff..0x4001, 0x7000..0x8000, 0x9000..0xa000];
        let others = [0x1fff..0x2001, 0x5000..0x6001, 0x6fff..0x7001, 0x7000..0x9001, 0x9fff..0xa001, 0xb000..0xb001];
        assert_eq!(covered.map(|range| covers(&list[..], range)), [true; 4]);
        assert_eq!(others.map(|range| covers(&list[..], range)), [false; 6]);
    }

    #[test]
    fn the_list_is_read_once_after_enough_questions() {
        let (heap, process) = (vec![0u8; 10_000], std::process::id().cast_signed());
        let [heap, code] = [heap.as_ptr().addr(), (parse as *const ()).addr()].map(|at| at as u64..at as u64 + 100);
        for (first, later, expected) in [(&heap, &code, true), (&code, &heap, false)] {
            let anonymity = Anonymity::default();
            assert!((0..QUESTIONS_BEFORE_READING).all(|_| !anonymity.is_proved(process, first.clone())));
            assert_eq!([first, later].map(|range| anonymity.is_proved(process, range.clone())), [expected; 2]);
        }
    }
}
