//! Picks free ports for attempts.
//!
//! A task binds its port itself, some time after the choice. So that nothing takes the port meanwhile, it is outside
//! the range from which the kernel picks, and the agent claims it with an abstract socket, which other agents in the
//! same network namespace see.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;

use allot_model::AttemptId;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, socket_with};

const EPHEMERAL_RANGE: &str = "/proc/sys/net/ipv4/ip_local_port_range";
/// Each claim takes a descriptor. Past this, the oldest is given up, since its task is the likeliest to have bound.
const MAX_CLAIMS: usize = 256;
/// One user must not be able to leave a node without ports for the others.
const PORTS_PER_USER: usize = 1024;
/// The most ports that one search finds in use by other programs. It runs in the agent's main loop.
const MAX_PROBES: usize = 512;

pub struct Ports {
    range: RangeInclusive<u16>,
    candidates: Vec<u16>,
    /// Searches go on from here, so that a port that was just freed, and whose old clients may return, comes last.
    next: usize,
    held: BTreeMap<AttemptId, Held>,
    taken: HashSet<u16>,
    by_user: HashMap<String, usize>,
    claims: VecDeque<(u16, OwnedFd)>,
}

struct Held {
    user: String,
    ports: Vec<u16>,
}

impl Ports {
    pub fn new(range: RangeInclusive<u16>) -> Self {
        let text = std::fs::read_to_string(EPHEMERAL_RANGE).unwrap_or_default();
        let candidates = match Vec::from_iter(text.split_whitespace().filter_map(|it| it.parse().ok()))[..] {
            [first, last] => outside(&range, first..=last),
            _ => range.clone().collect(),
        };
        Self {
            range,
            next: rand::random_range(0..candidates.len().max(1)),
            candidates,
            held: BTreeMap::new(),
            taken: HashSet::new(),
            by_user: HashMap::new(),
            claims: VecDeque::new(),
        }
    }

    /// Gives the attempt `count` more ports, or says why it cannot.
    pub fn pick(&mut self, id: AttemptId, user: &str, count: usize) -> Result<Vec<u16>, String> {
        if self.by_user.get(user).unwrap_or(&0) + count > PORTS_PER_USER {
            return Err(format!("one user's tasks may have at most {PORTS_PER_USER} ports on a node"));
        }
        let (later, earlier) = (self.next..self.candidates.len(), 0..self.next);
        let untaken = later.chain(earlier).filter(|at| !self.taken.contains(&self.candidates[*at]));
        let mut found = Vec::new();
        for at in untaken.take(MAX_PROBES + count) {
            if found.len() == count {
                break;
            }
            self.next = (at + 1) % self.candidates.len();
            let port = self.candidates[at];
            found.extend(claim(port).filter(|_| is_free(port)).map(|claim| (port, claim)));
        }
        if found.len() < count {
            let (first, last) = (self.range.start(), self.range.end());
            return Err(format!("too few ports are free in this node's port_range, {first}-{last}"));
        }
        let ports = Vec::from_iter(found.iter().map(|(port, _)| *port));
        for (port, claim) in found {
            self.add(id, user, port, Some(claim));
        }
        Ok(ports)
    }

    /// Records ports that were picked for the attempt earlier, perhaps by another agent of this directory.
    pub fn adopt(&mut self, id: AttemptId, user: &str, ports: impl IntoIterator<Item = u16>) {
        for port in ports {
            if !self.taken.contains(&port) {
                self.add(id, user, port, claim(port));
            }
        }
        // The keeper does not say whose an attempt is, but the desired state that follows does.
        if let Some(held) = self.held.get_mut(&id).filter(|held| held.user.is_empty() && !user.is_empty()) {
            held.user = user.into();
            *self.by_user.entry(user.into()).or_default() += held.ports.len();
        }
    }

    fn add(&mut self, id: AttemptId, user: &str, port: u16, claim: Option<OwnedFd>) {
        let held = self.held.entry(id).or_insert_with(|| Held { user: user.into(), ports: Vec::new() });
        held.ports.push(port);
        if !held.user.is_empty() {
            *self.by_user.entry(held.user.clone()).or_default() += 1;
        }
        self.taken.insert(port);
        self.claims.extend(claim.map(|claim| (port, claim)));
        if self.claims.len() > MAX_CLAIMS {
            self.claims.pop_front();
        }
    }

    pub fn release(&mut self, id: AttemptId) {
        let Some(Held { user, ports }) = self.held.remove(&id) else { return };
        if let Some(count) = self.by_user.remove(&user).filter(|count| *count > ports.len()) {
            self.by_user.insert(user, count - ports.len());
        }
        self.claims.retain(|(port, _)| !ports.contains(port));
        for port in ports {
            self.taken.remove(&port);
        }
    }

    pub fn holders(&self) -> Vec<AttemptId> {
        self.held.keys().copied().collect()
    }
}

/// Some machines make nearly every port ephemeral. A port that may be taken is then better than none.
fn outside(range: &RangeInclusive<u16>, ephemeral: RangeInclusive<u16>) -> Vec<u16> {
    let safe = Vec::from_iter(range.clone().filter(|port| !ephemeral.contains(port)));
    if safe.len() * 2 < range.len() { range.clone().collect() } else { safe }
}

fn claim(port: u16) -> Option<OwnedFd> {
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None).ok()?;
    let name = SocketAddrUnix::new_abstract_name(format!("allot-port-{port}").as_bytes()).ok()?;
    bind(&socket, &name).ok()?;
    Some(socket)
}

/// The probes go without `SO_REUSEADDR`, as the task may, so a port with lingering connections is not free.
fn is_free(port: u16) -> bool {
    let v4 = (AddressFamily::INET, SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)));
    let v6 = (AddressFamily::INET6, SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)));
    [v4, v6].into_iter().all(|(family, address)| {
        [SocketType::STREAM, SocketType::DGRAM].into_iter().all(|kind| {
            let socket = socket_with(family, kind, SocketFlags::CLOEXEC, None);
            // Any other error means that the machine lacks the protocol.
            socket.and_then(|socket| bind(&socket, &address)) != Err(Errno::ADDRINUSE)
        })
    })
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, UdpSocket};

    use allot_model::{JobId, TaskId};

    use super::*;

    fn id(job: u64) -> AttemptId {
        AttemptId { task: TaskId { job: JobId(job), group: 0, index: 0 }, number: 1 }
    }

    /// Another test's child has copies of the sockets that were closed, until its `exec`.
    fn pick_when_free(ports: &mut Ports, job: u64) -> Option<Vec<u16>> {
        let pause = |_: &String| std::thread::sleep(std::time::Duration::from_millis(5));
        (0..2000).find_map(|_| ports.pick(id(job), "ana", 1).inspect_err(pause).ok())
    }

    #[test]
    fn a_port_has_one_holder_among_agents_and_other_programs() {
        let port = Ports::new(12_000..=12_999).pick(id(1), "ana", 1).unwrap()[0];
        let [mut one, mut other] = [(); 2].map(|()| Ports::new(port..=port));
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        assert!(one.pick(id(1), "ana", 1).unwrap_err().contains("port_range"));
        drop(listener);
        let socket = UdpSocket::bind(("127.0.0.1", port)).unwrap();
        assert!(one.pick(id(1), "ana", 1).is_err());
        drop(socket);

        assert!(one.pick(id(1), "ana", 2).is_err());
        assert_eq!(pick_when_free(&mut one, 1), Some(vec![port]));
        assert!(one.pick(id(2), "ana", 1).is_err() && other.pick(id(2), "ana", 1).is_err());
        one.release(id(1));
        assert_eq!(pick_when_free(&mut other, 2), Some(vec![port]));
    }

    #[test]
    fn one_user_leaves_ports_and_descriptors_for_others() {
        let mut ports = Ports::new(13_000..=14_999);
        ports.adopt(id(0), "", 13_000..13_016);
        ports.adopt(id(0), "ana", []);
        let started = (1..).take_while(|job| ports.pick(id(*job), "ana", 16).is_ok()).count();
        assert_eq!((started + 1, ports.claims.len()), (PORTS_PER_USER / 16, MAX_CLAIMS));
        assert!(ports.pick(id(1000), "bo", 16).is_ok());
        ports.release(id(0));
        assert!(ports.pick(id(1001), "ana", 16).is_ok());
    }

    #[test]
    fn ephemeral_ports_are_avoided_while_most_of_the_range_is_left() {
        assert_eq!(outside(&(1..=4), 4..=9), [1, 2, 3]);
        assert_eq!(outside(&(1..=4), 2..=9), [1, 2, 3, 4]);
    }
}
