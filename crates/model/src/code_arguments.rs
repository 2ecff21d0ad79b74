//! Recognises the arguments that a shell or another interpreter runs: code, or the path of a script.

/// How an interpreter reads its options.
struct Interpreter {
    /// The program's names, with no version.
    names: &'static [&'static str],
    /// The letters of the options whose value is code.
    code_letters: &'static str,
    code_words: &'static [&'static str],
    /// The letters of the other options that take a value.
    value_letters: &'static str,
    value_words: &'static [&'static str],
    operand: Operand,
}

/// What the first argument that is no option is.
#[derive(Clone, Copy, PartialEq)]
enum Operand {
    /// A script. The arguments after it are the script's own.
    Script,
    /// A script, or code if `-c` came before it.
    ScriptOrCode,
    /// Code, unless `-f` has named a script.
    Code,
    /// Anything else. More options may follow it.
    Other,
}

const fn interpreter(
    names: &'static [&'static str],
    (code_letters, code_words): (&'static str, &'static [&'static str]),
    (value_letters, value_words): (&'static str, &'static [&'static str]),
    operand: Operand,
) -> Interpreter {
    Interpreter { names, code_letters, code_words, value_letters, value_words, operand }
}

const SHELLS: &[&str] = &["sh", "bash", "rbash", "dash", "ash", "zsh", "ksh", "mksh", "yash", "csh", "tcsh"];
const NODE_VALUES: &[&str] = &["--require", "--import", "--input-type", "--loader"];
const INTERPRETERS: &[Interpreter] = &[
    interpreter(SHELLS, ("", &[]), ("oO", &["--rcfile", "--init-file"]), Operand::ScriptOrCode),
    interpreter(&["fish", "nu"], ("cC", &["--command", "--commands"]), ("", &[]), Operand::Script),
    interpreter(&["python", "pypy", "ipython"], ("c", &[]), ("WX", &[]), Operand::Script),
    interpreter(&["perl"], ("eE", &[]), ("IMF", &[]), Operand::Script),
    interpreter(&["ruby"], ("e", &[]), ("IrCEF", &[]), Operand::Script),
    interpreter(
        &["node", "nodejs", "bun"],
        ("ep", &["-pe", "--eval", "--print"]),
        ("r", NODE_VALUES),
        Operand::Script,
    ),
    interpreter(&["Rscript", "R"], ("e", &[]), ("", &[]), Operand::Script),
    interpreter(&["julia"], ("eE", &["--eval", "--print"]), ("tpJL", &["--threads"]), Operand::Script),
    interpreter(&["lua", "luajit"], ("e", &[]), ("l", &[]), Operand::Script),
    interpreter(&["php"], ("r", &[]), ("dc", &[]), Operand::Script),
    interpreter(&["octave", "matlab"], ("", &["--eval", "-batch", "-r"]), ("", &[]), Operand::Script),
    interpreter(&["awk", "gawk", "mawk", "nawk"], ("e", &["--source"]), ("vF", &["--assign"]), Operand::Code),
    interpreter(&["sed"], ("e", &["--expression"]), ("l", &[]), Operand::Code),
    interpreter(&["pwsh"], ("", &["-c", "-Command", "-command"]), ("", &[]), Operand::Other),
    interpreter(&["psql", "duckdb"], ("", &["-c", "--command"]), ("", &[]), Operand::Other),
    interpreter(&["mysql", "mariadb"], ("", &["-e", "--execute"]), ("", &[]), Operand::Other),
    interpreter(
        &["su", "runuser", "flock", "script", "sg"],
        ("c", &["--command"]),
        ("", &[]),
        Operand::Other,
    ),
    interpreter(&["env"], ("S", &["--split-string"]), ("uC", &[]), Operand::Script),
];

/// Programs that join their arguments, and give them to a shell.
const JOINERS: &[&str] = &["ssh", "watch", "parallel"];
/// Programs that run the command in their later arguments, in the same directory.
const WRAPPERS: &[&str] = &[
    "env",
    "nice",
    "ionice",
    "nohup",
    "time",
    "timeout",
    "stdbuf",
    "setsid",
    "taskset",
    "numactl",
    "chrt",
    "sudo",
    "flock",
    "xargs",
    "busybox",
    "mpirun",
    "mpiexec",
    "xvfb-run",
    "uv",
    "poetry",
    "pipenv",
    "pixi",
    "conda",
    "mamba",
    "micromamba",
];
/// Programs whose options are too many to list, and whose first Python file is their script.
const PYTHON_LAUNCHERS: &[&str] = &["torchrun", "accelerate", "deepspeed", "uv", "python"];

/// `python` for `/usr/bin/python3.12`.
fn program_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.')
}

fn interpreter_named(word: &str) -> Option<&'static Interpreter> {
    let name = program_name(word);
    INTERPRETERS.iter().find(|interpreter| interpreter.names.contains(&name))
}

/// What an interpreter runs, as positions in the command.
#[derive(Default)]
struct Runs {
    code: Vec<usize>,
    script: Option<usize>,
}

impl Interpreter {
    /// No real command has this many options. The bound keeps the search through a long command linear.
    const MOST_OPTIONS: usize = 64;

    /// Reads the arguments after the interpreter at position `program`.
    fn read(&self, command: &[String], program: usize) -> Runs {
        let mut runs = Runs::default();
        let mut is_code = self.operand == Operand::Code;
        let mut words = command.iter().enumerate().skip(program + 1).take(Self::MOST_OPTIONS);
        while let Some((at, word)) = words.next() {
            let (option, has_value) = word.split_once('=').map_or((&**word, false), |(name, _)| (name, true));
            let is_shell = self.operand == Operand::ScriptOrCode;
            if self.code_words.contains(&option) {
                runs.code.extend(if has_value { Some(at) } else { words.next().map(|(at, _)| at) });
            } else if self.value_words.contains(&&**word) {
                words.next();
            } else if word.starts_with("--") {
                // No other long option is known to take the next word as its value.
            } else if let Some(letters) =
                word.strip_prefix('-').or(word.strip_prefix('+').filter(|_| is_shell))
            {
                is_code = if is_shell { is_code || letters.contains('c') } else { is_code && letters != "f" };
                let takes_value = |c: char| self.code_letters.contains(c) || self.value_letters.contains(c);
                let Some(letter) = letters.find(takes_value) else { continue };
                let is_attached = letter + 1 < letters.len() && !is_shell;
                let value = if is_attached { Some(at) } else { words.next().map(|(at, _)| at) };
                runs.code.extend(value.filter(|_| self.code_letters.contains(&letters[letter..=letter])));
            } else if self.operand != Operand::Other {
                match runs.code[..] {
                    [] if is_code => runs.code.push(at),
                    [] => runs.script = Some(at),
                    _ => {}
                }
                break;
            }
        }
        runs
    }
}

/// Whether the word at this position may be a program that the command runs, and not only an argument.
fn may_be_program(command: &[String], at: usize) -> bool {
    at == 0 || WRAPPERS.contains(&program_name(&command[0]))
}

/// An argument that is run as code.
pub(crate) struct Code<'a> {
    pub text: &'a str,
    pub interpreter: &'a str,
    pub is_shell: bool,
    /// Whether the argument is only one word of the code.
    pub is_joined: bool,
}

/// An interpreter is recognised anywhere in the command, so the programs that wrap it need not be known.
pub(crate) fn code_arguments(command: &[String]) -> Vec<Code<'_>> {
    let mut by_position = std::collections::BTreeMap::new();
    for (at, word) in command.iter().enumerate() {
        let interpreter = program_name(word);
        let is_joined = JOINERS.contains(&interpreter) && may_be_program(command, at);
        let positions = match interpreter_named(word) {
            Some(known) => known.read(command, at).code,
            None if is_joined => (at + 1..command.len()).collect(),
            None => continue,
        };
        let is_shell = SHELLS.contains(&interpreter);
        by_position.extend(
            positions
                .into_iter()
                .map(|at| (at, Code { text: &command[at], interpreter, is_shell, is_joined })),
        );
        if is_joined {
            break;
        }
    }
    by_position.into_values().collect()
}

/// The position of the argument that names the script which the command runs. `is_script` says whether a path is
/// that of a file which starts with `#!`.
pub fn script_position(command: &[String], is_script: impl Fn(&str) -> bool) -> Option<usize> {
    for (at, word) in command.iter().enumerate().take_while(|(at, _)| may_be_program(command, *at)) {
        let name = program_name(word);
        let is_python_file = |at: &usize| command[*at].ends_with(".py");
        match interpreter_named(word).filter(|_| !WRAPPERS.contains(&name)) {
            // What follows `python -m` is a module, whose own arguments may name any file.
            Some(known) => {
                let script = known.read(command, at).script.filter(|at| command[at - 1] != "-m");
                let is_launcher = command.iter().any(|word| word.starts_with("torch.distributed."));
                if script.is_some() || !is_launcher {
                    return script.or_else(|| (word.contains('/') && is_script(word)).then_some(at));
                }
            }
            None if word.contains('/') && is_script(word) => return Some(at),
            None => {}
        }
        if PYTHON_LAUNCHERS.contains(&name) {
            return (at + 1..command.len()).find(is_python_file);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<String> {
        line.split(' ').map(Into::into).collect()
    }

    #[test]
    fn code_is_found_behind_options_and_wrappers() {
        for line in [
            "sh -c CODE name argument",
            "/bin/bash -lc CODE",
            "bash --norc -euo pipefail +x -c -- CODE",
            "zsh -ce CODE",
            "env A=1 timeout 5 busybox sh -c CODE",
            "docker run image bash -c CODE",
            "python3.12 -u -W ignore -c CODE -c",
            "python -cCODE",
            "perl -MJSON -lane CODE file",
            "node --require x --eval=CODE",
            "node -pe CODE",
            "awk -F , -v a=b CODE file",
            "sed -i -E CODE file",
            "flock file -c CODE",
            "nice ssh CODE",
        ] {
            let command = words(line);
            let found = code_arguments(&command);
            assert!(matches!(&found[..], [code] if code.text.ends_with("CODE")), "{line}");
        }
        for line in ["wc -c a", "sh run.sh -c a", "python -m x -c a", "awk -f x a", "./tool watch a", "sh -c"]
        {
            assert!(code_arguments(&words(line)).is_empty(), "{line}");
        }
    }

    #[test]
    fn the_script_is_the_program_or_an_interpreters_first_operand() {
        let script = |line: &str| {
            let command = words(line);
            script_position(&command, |path| path.ends_with(".sh")).map(|at| command[at].clone())
        };
        for (line, expected) in [
            ("./run.sh other.sh", "./run.sh"),
            ("bash -e -o pipefail run.sh ./other.sh", "run.sh"),
            (".venv/bin/python -u src/train.py eval.py", "src/train.py"),
            ("env A=1 timeout 5 ./run.sh", "./run.sh"),
            ("nice -n 3 Rscript --vanilla fit.R", "fit.R"),
            ("awk -f sum.awk data", "sum.awk"),
            ("torchrun --nproc-per-node 2 train.py", "train.py"),
            ("python -m torch.distributed.run --nnodes 2 train.py", "train.py"),
        ] {
            assert_eq!(script(line).as_deref(), Some(expected), "{line}");
        }
        for line in ["cat ./run.sh", "sh -c ./run.sh", "python -m black a.py", "./binary a.py", "make"] {
            assert_eq!(script(line), None, "{line}");
        }
    }
}
