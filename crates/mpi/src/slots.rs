//! How many ranks a launcher starts in each member.

/// With one of these, the command itself says where its ranks go.
const PLACING_OPTIONS: [&str; 13] = [
    "N",
    "H",
    "f",
    "host",
    "hosts",
    "hostfile",
    "machinefile",
    "map-by",
    "npernode",
    "npersocket",
    "perhost",
    "pernode",
    "ppn",
];

/// One for each of a member's CPUs, unless the launcher's arguments ask for fewer ranks. Both launchers fill one host
/// before the next, which would leave the last members idle and put several ranks on the first one's GPU.
pub fn slots(cpus: &[u64], arguments: &[String]) -> Vec<u64> {
    // With fewer ranks than members, the program may spawn the rest, and `MPI_UNIVERSE_SIZE` counts the slots.
    let to_spread = cpus.len() as u64..cpus.iter().sum();
    let Some(mut left) = ranks_asked_for(arguments).filter(|ranks| to_spread.contains(ranks)) else {
        return cpus.into();
    };
    let mut slots = vec![0; cpus.len()];
    while left > 0 {
        for (slots, cpus) in slots.iter_mut().zip(cpus) {
            let more = u64::from(*slots < *cpus).min(left);
            *slots += more;
            left -= more;
        }
    }
    slots
}

/// The value of `-n`, if it is certain that it is the launcher's, and that nothing else places the ranks.
fn ranks_asked_for(arguments: &[String]) -> Option<u64> {
    fn option(word: &str) -> Option<&str> {
        word.strip_prefix('-')?.trim_start_matches('-').split('=').next()
    }
    let places = |word: &String| word == ":" || option(word).is_some_and(|it| PLACING_OPTIONS.contains(&it));
    if arguments.iter().any(places) {
        return None;
    }
    let mut words = arguments.iter();
    loop {
        // A word that is no option is the program, or the value of an option that is not known here.
        let values = match option(words.next()?)? {
            "n" | "np" | "c" => return words.next()?.parse().ok(),
            "env" | "genv" => usize::from(!words.next()?.contains('=')),
            "x" | "bind-to" | "wdir" => 1,
            "mca" | "gmca" | "prtemca" => 2,
            _ => 0,
        };
        words.by_ref().take(values).for_each(drop);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fewer_ranks_than_cpus_are_spread_unless_the_command_places_them() {
        let slots = |line: &str| slots(&[4, 1, 4], &Vec::from_iter(line.split(' ').map(String::from)));
        assert_eq!(slots("-np 3 ./a -n 5"), [1, 1, 1]);
        assert_eq!(slots("--tag-output --mca a b -x A -genv B=1 -genv C 2 -n 6 ./a"), [3, 1, 2]);
        for line in
            ["./a -n 3", "-genv A=1 ./a -n 3", "-n 2 a", "-n 20 a", "-n 3 -N 3 a", "-n 3 a : -n 1 b", "-n"]
        {
            assert_eq!(slots(line), [4, 1, 4], "{line}");
        }
    }
}
