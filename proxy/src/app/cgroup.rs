//! Fitting the default of `cache.maxMemory` to the process's cgroup.

use std::path::Path;

use kubeveil_filters::config::Config;

/// What the process may take beyond 1.25 times `cache.maxMemory`, and some room for connections.
const FIXED: usize = (64 + 16) << 20;
const LEAST: usize = 8 << 20;

pub fn fit(mut config: Config) -> Config {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    if let Some(limit) = memory_limit(Path::new("/sys/fs/cgroup"), &groups) {
        config.lower_default_max_memory((limit.saturating_sub(FIXED) / 5 * 4).max(LEAST));
    }
    config
}

/// The lowest limit of the process's groups and their parents, in either version of cgroups.
fn memory_limit(root: &Path, groups: &str) -> Option<usize> {
    let of_line = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            "memory" => (root.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group: &Path| std::fs::read_to_string(mount.join(group).join(file)).ok();
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups
            .filter_map(|it| read(it)?.trim().parse::<usize>().ok())
            .min()
    };
    groups.lines().filter_map(of_line).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_above_the_process_counts() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("pod/memory.max", "3000\n"),
            ("pod/container/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "2000\n"),
        ] {
            let file = root.path().join(file);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, text).unwrap();
        }
        let limit = |groups| memory_limit(root.path(), groups);
        assert_eq!(limit("0::/pod/container\n"), Some(3000));
        // In a container, the mount's root is the group that the host knows by this path.
        assert_eq!(limit("3:cpu:/a\n2:memory:/docker/a\n"), Some(2000));
        assert_eq!(limit("0::/other\n"), None);
    }

    #[test]
    fn only_the_default_is_lowered() {
        for (text, expected) in [("{}", 1 << 20), ("cache: {maxMemory: 2Gi}", 2 << 30)] {
            let mut config = Config::parse(text.as_bytes()).unwrap();
            config.lower_default_max_memory(1 << 20);
            assert_eq!(*config.cache.max_memory, expected);
        }
    }
}
