# Runs one rank as its child, and reports how that ended. launch/failure/transcript.py reads the reports.
#
#   perl -t rank_wrapper.pl KEY=VALUE,... PROGRAM ARGUMENT...
#
#   rank      the variable that holds the rank's number
#   accept    exit codes that are no failure, with + between them. The launcher is told 0, and so ends no other rank
#   forward   pass signals on to the rank, for a launcher that signals only the process that it started
#   observe   load the observer into the rank, and hear its notes. With 2 the launch has several ranks
#   trust     judge the rank by its exit status alone
#   quiet     PERL_BADLANG was set only for this script, and is not to reach the rank
#   linger    seconds to wait after a failure
#   least     seconds to last after a success
#   usage     report the rank's CPU time and, if this is the number of getrusage(2), its peak memory
#   reports   the launch's folder. It comes last, since a path may hold a comma
#
# A rank that uses MPI has a connection to its launcher, by PMI or PMIx. It is led through this process, where
# pmi_relay.pl follows it. Where MPI has another way to its launcher, only the observer sees it.
#
# Every rank pays for this script, so it loads no module, and its other parts only when it needs them. Perl starts in a
# quarter of Python's time, and a shell can neither relay a socket nor tell exit(139) from SIGSEGV. With -t, Perl ignores
# PERL5OPT and PERL5LIB.

my ($AF_UNIX, $AF_INET, $SOCK_STREAM, $MSG_PEEK) = (1, 2, 1, 2);
my ($F_SETFD, $FD_CLOEXEC, $WNOHANG, $ENOENT, $EINTR) = (2, 1, 1, 2, 4);

$SIG{__WARN__} = sub { };    # -t warns of all that comes from outside
my ($settings, @command) = @ARGV;
(my $pairs, our $folder) = split /,reports=/, $settings, 2;
our %option = map { split /=/, $_, 2 } split /,/, $pairs;
my $began = $option{least} ? uptime() : 0;
my $host = contents('/proc/sys/kernel/hostname') =~ /([\w.-]+)/ ? $1 : '?';
our $kills_before = kills_for_memory();

our @connections;    # each has the sockets "rank" and "launcher", and what has passed between them
our ($child, $status, $has_spoken, $has_stopped_all, $told_to_end);
my @ignored;
delete $ENV{PERL_BADLANG} if $option{quiet};
my ($notes, $notes_sink) = $option{observe} ? load_observer() : ();
my $rank_end = divert_pmi();
our ($listener, $pmix_server) = divert_pmix();
my $offered = ($rank_end ? ' pmi=1' : '') . ($listener ? ' pmix=1' : '');
catch_signals();
start_rank();
wait_for_rank();
finish();

sub load { return require(__FILE__ =~ s/rank_wrapper\.pl$/$_[0]/r) }

sub contents {
    my ($path) = @_;
    open(my $file, '<', $path) or return '';
    local $/;
    return scalar <$file>;
}

sub uptime { return (split ' ', contents('/proc/uptime'))[0] }

sub kills_for_memory { return contents('/proc/vmstat') =~ /^oom_kill (\d+)/m ? $1 : 0 }

sub pause {
    my ($seconds) = @_;
    (undef, $seconds) = select(undef, undef, undef, $seconds) while ($seconds // 0) > 0;    # a signal cuts it short
}

sub send_all {
    my ($handle, $data) = @_;
    while (length $data) {
        my $sent = syswrite($handle, $data);
        return 0 if !defined $sent && $! != $EINTR;
        substr($data, 0, $sent // 0) = '';
    }
    return 1;
}

# --- Running the rank

sub divert_pmi {
    return if ($ENV{PMI_FD} // '') !~ /^\d+$/ || !-S "/dev/fd/$ENV{PMI_FD}";
    open(my $launcher, '+<&=', $ENV{PMI_FD}) or return;
    socketpair(my $ours, my $theirs, $AF_UNIX, $SOCK_STREAM, 0) or give_up("cannot relay PMI: $!");
    binmode $_ for $launcher, $ours;
    fcntl($launcher, $F_SETFD, $FD_CLOEXEC);
    fcntl($theirs, $F_SETFD, 0);
    $ENV{PMI_FD} = fileno $theirs;
    push @connections, {rank => $ours, launcher => $launcher};
    return $theirs;
}

sub divert_pmix {
    my $address = qr{tcp4://127\.0\.0\.1:(\d+)};
    my @names = grep { /^PMIX_SERVER_URI/ && $ENV{$_} =~ $address } keys %ENV;
    return if !@names;
    my ($server_port) = $ENV{$names[0]} =~ $address;
    socket(my $socket, $AF_INET, $SOCK_STREAM, 0) or give_up("cannot relay PMIx: $!");
    bind($socket, loopback(0)) && listen($socket, 8) or give_up("cannot relay PMIx: $!");
    my $port = unpack 'x2 n', getsockname $socket;
    $ENV{$_} =~ s/:$server_port\b/:$port/ for @names;
    return $socket, loopback($server_port);
}

sub loopback { return pack 'S n C4 x8', $AF_INET, $_[0], 127, 0, 0, 1 }

# observer/rank.c describes the variable. The rank holds no descriptor for its notes: it opens ours by name.
sub load_observer {
    pipe(my $source, my $sink) or return;
    my $library = __FILE__ =~ s{process/rank_wrapper\.pl$}{observer/libobserver.so}r;
    my $inode = (stat $sink)[1];
    $ENV{LD_PRELOAD} = join ':', grep { length } $ENV{LD_PRELOAD}, $library;
    $ENV{MPIRUN_KIT_RANK} = sprintf '%010d %s 0 - /proc/%d/fd/%d', $$, $inode, $$, fileno $sink;
    return $source, $sink;
}

sub catch_signals {
    my %ends = map { $_ => 1 } qw(HUP INT QUIT ALRM TERM XCPU);
    my %faults = map { $_ => 1 } qw(ILL BUS FPE SEGV);
    my $handler = sub {
        my ($name) = @_;
        $told_to_end ||= $ends{$name};
        kill $name, $child if $option{forward} && $child;
        $SIG{$name} = 'DEFAULT' if $faults{$name};    # a fault of this process's own would come again for ever
    };
    for my $name (grep { !/^(?:KILL|STOP|CHLD|CLD|IOT|POLL|UNUSED|PIPE|NUM3[23]|__\w+)$/ } keys %SIG) {
        push @ignored, $name if ($SIG{$name} // '') eq 'IGNORE';
        $SIG{$name} = $handler;
    }
    $SIG{CHLD} = sub { };    # which interrupts select
}

sub start_rank {
    $child = fork // give_up("cannot start $command[0]: $!");
    if (!$child) {
        $SIG{$_} = 'IGNORE' for @ignored;
        my $program = $command[0];
        { exec {$program} @command }
        exec {"./$program"} @command if $! == $ENOENT && $program !~ m{/};    # where launchers look too
        send_all(\*STDERR, "mpirun-kit: $program: $!\n");
        exit($! == $ENOENT ? 127 : 126);
    }
    kill 'TERM', $child if $told_to_end;
    $SIG{PIPE} = 'IGNORE';
    binmode STDERR;
    close $rank_end if $rank_end;
    open(STDIN, '<', '/dev/null');    # whoever writes to the rank must see it close its input
}

sub give_up {
    send_all(\*STDERR, "mpirun-kit: $_[0]\n");
    load('rank_failure.pl');
    report_failure('end=exit code=126');
    pause($option{linger});
    exit 126;
}

sub wait_for_rank {
    my @sockets = grep { $_ } $listener, map { $_->{rank} } @connections;
    while (@sockets) {
        $status = $? if waitpid($child, $WNOHANG) > 0;
        my $ready = '';
        vec($ready, fileno $_, 1) = 1 for @sockets;
        select($ready, undef, undef, defined $status ? 0 : 2) > 0 or $ready = '';
        my @active = grep { vec($ready, fileno $_, 1) } @sockets;
        if (grep { has_traffic($_) } @active) {
            load($_) for 'rank_failure.pl', 'pmi_relay.pl';
            relay_until_end();
            last;
        }
        last if defined $status;
        @sockets = grep { !vec($ready, fileno $_, 1) } @sockets;    # the rank has closed these
    }
    until (defined $status) {
        $status = $? if waitpid($child, 0) > 0;
    }
}

sub has_traffic {
    my ($socket) = @_;
    return 1 if $listener && $socket == $listener;
    recv($socket, my $data, 1, $MSG_PEEK);
    return length $data;
}

# --- Reporting

sub finish {
    my ($code, %noted) = ($status >> 8, read_notes());
    if ($status || $has_spoken || %noted) {
        load('rank_failure.pl');
        exit_if_failed(%noted);
    }
    finalize_for_rank($_) for grep { $_->{in_mpi} } @connections;
    my $seen = join '', $offered, map { " $_=1" } grep { $noted{$_} } qw(unstarted cleared finalized);
    report_success($has_spoken ? ('ended', "end=exit code=$code") : ('outside', "end=outside code=$code$seen"));
    pause($began + $option{least} - uptime()) if $option{least};
    exit 0;
}

# How many times the observer has noted each thing.
sub read_notes {
    my ($ready, $text, %counts) = ('', '');
    return if !$notes;
    vec($ready, fileno $notes, 1) = 1;
    sysread($notes, $text, 1 << 20) if select($ready, undef, undef, 0) > 0;
    $counts{$_}++ for $text =~ /:(\w+)$/mg;
    return %counts;
}

sub report_success {
    my ($kind, $fields) = @_;
    my $line = report_line($fields);
    send_all(\*STDERR, $line) if defined $folder && !store($kind, $line);
}

sub report_line {
    my ($fields) = @_;
    my $rank = $ENV{$option{rank} // ''} // '?';
    my ($launch) = ($folder // '') =~ /(\w{8})$/;
    $fields .= used() if $option{usage};
    return "mpirun-kit: rank=$rank host=$host pid=" . ($child // $$) . " $fields" . ($launch ? " launch=$launch\n" : "\n");
}

sub used {
    my (undef, undef, $user, $system) = times;
    my ($RUSAGE_CHILDREN, $buffer) = (-1, "\0" x 256);
    syscall($option{usage} + 0, $RUSAGE_CHILDREN, $buffer) if $option{usage} > 0;
    return sprintf ' ms=%d kb=%d', 1000 * ($user + $system), unpack 'x32 q', $buffer;
}

# Each node has files of its own, since NFS keeps appended lines whole only among the processes of one node.
sub store {
    my ($kind, $line) = @_;
    defined $folder && open(my $file, '>>:raw', "$folder/$kind.$host") or return 0;
    return send_all($file, $line) && close $file;
}
