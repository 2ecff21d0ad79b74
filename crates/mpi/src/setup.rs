//! The variables and files through which MPI libraries and their launchers find a gang.

use std::collections::HashSet;
use std::ffi::OsString;
use std::net::IpAddr;
use std::path::Path;

use crate::launcher::{HOST_PREFIX, MEMBERS_VARIABLE, NEEDS_MPIRUN};
use crate::slots::slots;

const MEMBERS_FILE: &str = "mpi-members";
const HYDRA_HOSTS: &str = "mpich-hosts";
const OPEN_MPI_HOSTS: &str = "open-mpi-hosts";

/// Open MPI 4 reads the names with `OMPI_`. Open MPI 5 has another runtime, which reads those with `PRTE_`.
const OPEN_MPI: [(&str, &str); 10] = [
    // Other nodes get these values too, so they name `allot` without its path.
    ("OMPI_MCA_plm_rsh_agent", "allot mpi rsh open-mpi"),
    ("PRTE_MCA_plm_ssh_agent", "allot mpi rsh open-mpi"),
    ("OMPI_MCA_orte_fork_agent", "allot mpi rank open-mpi"),
    ("PRTE_MCA_odls_base_exec_agent", "allot mpi rank open-mpi"),
    ("OMPI_MCA_plm_rsh_no_tree_spawn", "1"),
    ("PRTE_MCA_plm_ssh_no_tree_spawn", "1"),
    // A daemon that detached would leave its step, and its errors would be lost.
    ("OMPI_MCA_orte_leave_session_attached", "1"),
    ("OMPI_MCA_if_base_do_not_resolve", "1"),
    // Members may have one host name. Their files of shared memory would then have the same names, which crashes the
    // ranks, and Open MPI 5's hierarchical collectives would hang.
    ("OMPI_MCA_shmem", "sysv"),
    ("OMPI_MCA_coll_han_priority", "0"),
];

const OPEN_MPI_PLACEMENT: [(&str, &str); 4] = [
    // The ranks of every job on a node would be bound to the same first cores.
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("PRTE_MCA_hwloc_default_binding_policy", "none"),
    // `-n` may exceed the CPUs, as with MPICH. Without `slot`, the leader would get every rank.
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("PRTE_MCA_rmaps_default_mapping_policy", "slot:oversubscribe"),
];

/// Open MPI refuses to run as root without these.
pub const VARIABLES_FOR_ROOT: [&str; 2] = ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"];

/// What tells Open MPI the size of a task that is in no gang, unless its job sets these.
pub fn variables_alone(cpus: u64) -> Vec<(&'static str, OsString)> {
    let slots = ["OMPI_MCA_orte_set_default_slots", "PRTE_MCA_prte_set_default_slots"];
    let slots = slots.map(|name| (name, cpus.to_string().into()));
    OPEN_MPI_PLACEMENT.map(|(name, value)| (name, value.into())).into_iter().chain(slots).collect()
}

pub struct Peer {
    /// The address of the member's node.
    pub address: String,
    pub group: u32,
    pub index: u32,
    pub millicores: u64,
}

impl Peer {
    fn cpus(&self) -> u64 {
        self.millicores.div_ceil(1000).max(1)
    }

    fn is_on_loopback(&self) -> bool {
        self.address == "localhost" || self.address.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    }
}

/// What one member needs for `mpirun` and `mpiexec`.
pub struct Setup<'a> {
    pub rank: u32,
    /// The gang's members, by rank.
    pub peers: &'a [Peer],
    /// The arguments of the member's program, if that is a launcher.
    pub arguments: &'a [String],
    /// The `allot` program.
    pub program: &'a Path,
    /// The directory that will hold [`Self::files`].
    pub dir: &'a Path,
}

impl Setup<'_> {
    /// The name and text of each file.
    ///
    /// A member other than the leader lists only the leader, as a remote host. If it runs `mpirun` too, that calls the
    /// launcher, which refuses, and so the program does not run once for each member.
    pub fn files(&self) -> Vec<(String, String)> {
        let is_leader = self.rank == 0;
        let (mut members, mut hydra, mut open_mpi) = (String::new(), String::new(), String::new());
        let mut addresses = HashSet::new();
        let listed = if is_leader { self.peers.len() } else { 1 };
        let slots = slots(&Vec::from_iter(self.peers.iter().map(Peer::cpus)), self.arguments);
        for (rank, (peer, slots)) in self.peers.iter().zip(slots).enumerate().take(listed) {
            // Both launchers merge hosts of one name, and members that share a node must each run their own ranks.
            let name = format!("{HOST_PREFIX}{rank}");
            // Hydra looks each name up, which may be slow for one that does not exist. A colon would end the name.
            let has_own_address = addresses.insert(&peer.address) && !peer.address.contains(':');
            members += &format!("{} {} {}\n", peer.group, peer.index, peer.address);
            hydra += &format!("{}:{slots}\n", if has_own_address { &peer.address } else { &name });
            open_mpi +=
                &format!("{} slots={slots}\n", if is_leader && rank == 0 { "localhost" } else { &name });
        }
        vec![(MEMBERS_FILE.into(), members), (HYDRA_HOSTS.into(), hydra), (OPEN_MPI_HOSTS.into(), open_mpi)]
    }

    /// The variables that the member gets unless its job sets them.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        let file = |name| self.dir.join(name).into_os_string();
        let mut variables = vec![
            (MEMBERS_VARIABLE, file(MEMBERS_FILE)),
            ("HYDRA_HOST_FILE", file(HYDRA_HOSTS)),
            ("HYDRA_LAUNCHER", "rsh".into()),
            ("HYDRA_LAUNCHER_EXEC", self.program.into()),
            ("HYDRA_LAUNCHER_EXTRA_ARGS", "mpi rsh hydra".into()),
            // Otherwise the leader would itself run the ranks of every member on its machine.
            ("HYDRA_LAUNCHER_AUTOFORK", "0".into()),
            // The launcher passes the variables on, without those that describe the leader.
            ("HYDRA_ENV", "none".into()),
        ];
        let size = self.peers.len().to_string().into();
        let own = [
            ("OMPI_MCA_orte_default_hostfile", "PRTE_MCA_prte_default_hostfile", file(OPEN_MPI_HOSTS)),
            // Each daemon's step lasts as long as the program, so all must be allowed at once.
            ("OMPI_MCA_plm_rsh_num_concurrent", "PRTE_MCA_plm_ssh_num_concurrent", size),
        ];
        variables.extend(own.into_iter().flat_map(|(old, new, value)| [(old, value.clone()), (new, value)]));
        variables
            .extend(OPEN_MPI.iter().chain(&OPEN_MPI_PLACEMENT).map(|(name, value)| (*name, value.into())));
        // On a machine with no network, members could otherwise not reach each other.
        if self.peers.iter().all(Peer::is_on_loopback) {
            variables.push(("OMPI_MCA_btl_tcp_if_include", "lo".into()));
        }
        if self.peers.len() > 1 {
            variables.push((NEEDS_MPIRUN.0, NEEDS_MPIRUN.1.into()));
        }
        variables
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files(rank: u32) -> Vec<String> {
        let peer =
            |address: &str, index, millicores| Peer { address: address.into(), group: 0, index, millicores };
        let peers = [peer("n1", 4, 2000), peer("n1", 5, 100), peer("n2", 6, 1500), peer("fd00::1", 7, 0)];
        let setup =
            Setup { rank, peers: &peers, program: "allot".as_ref(), dir: "/".as_ref(), arguments: &[] };
        setup.files().into_iter().map(|(_, text)| text).collect()
    }

    #[test]
    fn each_member_is_a_host_of_its_own_with_a_slot_for_each_cpu() {
        let expected = [
            "0 4 n1\n0 5 n1\n0 6 n2\n0 7 fd00::1\n",
            "n1:2\nmember-1:1\nn2:2\nmember-3:1\n",
            "localhost slots=2\nmember-1 slots=1\nmember-2 slots=2\nmember-3 slots=1\n",
        ];
        assert_eq!(files(0), expected);
    }

    #[test]
    fn only_the_leader_lists_itself() {
        assert_eq!(files(2), ["0 4 n1\n", "n1:2\n", "member-0 slots=2\n"]);
    }
}
