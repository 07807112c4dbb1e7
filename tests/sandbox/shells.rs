//! Jobs under the login shells that sites use besides Bash and Dash.

use pbs_sandbox::Unpacked;

use crate::harness::{Sandbox, assert_has};

/// The options with which `qsub` picks this shell: the machine's, or else Debian's.
fn options_for(shell: &str) -> String {
    if let Ok(installed) = which::which(shell) {
        return format!("-S '{}'", installed.display());
    }
    let unpacked = Unpacked::get("shells", &["tcsh", "zsh"]).unwrap();
    let [(_, path), (variable, libraries)] = unpacked.environment();
    let program = which::which_in(shell, Some(path), "/").unwrap();
    format!("-S '{}' -v '{variable}={libraries}'", program.display())
}

#[test]
fn tcsh_and_zsh_run_a_script_with_its_arguments_and_status() {
    let pbs = Sandbox::with_options(&["--nodes=1"]);
    // Only a zsh that is a login shell reads this, and it takes `pbsdsh` off the path.
    pbs.write(".zprofile", "PATH=/usr/bin:/bin; export FROM_PROFILE=yes\n");
    for (shell, script, output) in [
        // With no `#!` line, tcsh itself runs a script that starts with a comment.
        ("tcsh", "#PBS -r n\nset words = ($argv:q)\necho $#words $words[1]", "2 two words"),
        ("zsh", "echo $FROM_PROFILE $# $1", "yes 2 two words"),
    ] {
        let job = pbs.qsub(
            &format!(r#"{} -v ZDOTDIR="$PWD" -F "'two words' more""#, options_for(shell)),
            &format!("{script}\npbsdsh echo task\nsh -c 'echo oops >&2'\nexit 3\n"),
        );
        assert_has(&pbs.await_state(&job, 'C'), "exit_status = 3");
        // Before this, tcsh warns that it has no terminal.
        assert_has(&pbs.read(&format!("job.o{job}")), &format!("{output}\ntask"));
        assert_has(&pbs.read(&format!("job.e{job}")), "oops");

        let awkward = [
            "hi!there",
            r"x\y",
            "",
            "$HOME `id` ~ *",
            "two\nlines",
            "it's \"é\"",
            "a\tb;#",
            "^a^b",
        ];
        pbs.write(
            "words",
            awkward.map(|word| format!("'{}'", word.replace('\'', r"'\''"))).join(" "),
        );
        let job = pbs.qsub(
            &format!(r#"{} -F "$(cat words)""#, options_for(shell)),
            "#!/bin/sh\nprintf '[%s]' \"$@\"\n",
        );
        assert_has(&pbs.await_state(&job, 'C'), "exit_status = 0");
        assert_has(&pbs.read(&format!("job.o{job}")), &format!("[{}]", awkward.join("][")));
    }
}
