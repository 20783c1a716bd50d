//! CPU time and memory, as Linux's /proc gives them.

use std::fs::{read_dir, read_to_string};

/// The unit of time in /proc, which is the same on every architecture that Rust supports.
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// With the children that it has reaped.
    pub cpu_seconds: f64,
    /// Resident memory at its highest.
    pub peak_bytes: u64,
}

/// By the name under which each process is reported.
pub type Usages = Vec<(&'static str, Usage)>;

impl Usage {
    pub fn of(pid: u32) -> Self {
        let status = read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
        Self {
            cpu_seconds: Stat::of(pid).map_or(0.0, |stat| stat.cpu_seconds),
            peak_bytes: peak.and_then(|kibibytes| kibibytes.parse::<u64>().ok()).unwrap_or(0) * 1024,
        }
    }
}

#[derive(Debug, PartialEq)]
struct Stat {
    is_zombie: bool,
    parent: u32,
    cpu_seconds: f64,
}

impl Stat {
    fn of(pid: u32) -> Option<Self> {
        Self::parse(&read_to_string(format!("/proc/{pid}/stat")).ok()?)
    }

    fn parse(text: &str) -> Option<Self> {
        // The name before these fields may hold spaces and parentheses.
        let fields: Vec<_> = text.rsplit_once(") ")?.1.split(' ').collect();
        Some(Self {
            is_zombie: fields[0] == "Z",
            parent: fields.get(1)?.parse().ok()?,
            cpu_seconds: seconds(fields.get(11..15)?),
        })
    }
}

fn seconds(ticks: &[&str]) -> f64 {
    ticks.iter().filter_map(|ticks| ticks.parse::<f64>().ok()).sum::<f64>() / TICKS_PER_SECOND
}

pub fn is_zombie(pid: u32) -> bool {
    Stat::of(pid).is_none_or(|stat| stat.is_zombie)
}

pub fn children(parent: u32) -> impl Iterator<Item = u32> {
    let pids = read_dir("/proc").into_iter().flatten();
    pids.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .filter(move |pid| Stat::of(*pid).is_some_and(|stat| stat.parent == parent))
}

/// The CPU time of a process and of its children, living or reaped.
pub fn family_cpu_seconds(parent: u32) -> f64 {
    children(parent).chain([parent]).filter_map(Stat::of).map(|stat| stat.cpu_seconds).sum()
}

/// The time that all CPUs have spent on anything but waiting.
pub fn machine_cpu_seconds() -> f64 {
    let text = read_to_string("/proc/stat").unwrap_or_default();
    match text.split_whitespace().collect::<Vec<_>>()[..] {
        ["cpu", user, nice, system, _idle, _iowait, irq, softirq, ..] => {
            seconds(&[user, nice, system, irq, softirq])
        }
        _ => 0.0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_time_is_found_behind_any_process_name() {
        let stat = Stat::parse("7 (a) R (b) Z 3 7 7 0 -1 4 90 0 0 0 100 50 20 30 20 0 1 0 9");
        assert_eq!(stat, Some(Stat { is_zombie: true, parent: 3, cpu_seconds: 2.0 }));
    }
}
