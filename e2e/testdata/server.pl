# Answers /stream/N with N lines, ten a second, /until/PATH with lines until that file exists and then "end",
# /events and /heartbeat/ID with events for ever, and anything else with one. A signal cuts them short.
use IO::Socket::INET;
$| = 1;
$SIG{CHLD} = "IGNORE";
my $server = IO::Socket::INET->new(LocalAddr => $ENV{LISTEN} // "127.0.0.1:$ENV{GPUSHARE_PORT}", Listen => 64, ReuseAddr => !!$ENV{LISTEN}, ReusePort => !!$ENV{REUSE}) or die $!;
print "ready\n";
while (my $client = $server->accept) {
	next if fork;
	my ($path) = <$client> =~ /^GET (\S+)/;
	1 while <$client> =~ /\S/;
	print "$path\n" if $path ne "/health";
	my $line = "$ENV{NOMAD_JOB_ID} attempt $ENV{GPUSHARE_ATTEMPT}\n";
	if ($path =~ m{^/(events|heartbeat/)}) {
		print $client "HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n";
		sleep 1 while print $client "data: $line\n";
		exit;
	}
	if (my ($file) = $path =~ m{^/until(/.+)}) {
		print $client "HTTP/1.0 200 OK\r\n\r\n";
		select undef, undef, undef, 0.1 while print($client $line) and !-e $file;
		print $client "end\n";
		exit;
	}
	print($client "HTTP/1.0 404 Not Found\r\n\r\n"), exit if $path eq "/helth";
	my $lines = $path =~ m{^/stream/(\d+)} ? $1 : 1;
	print $client "HTTP/1.0 200 OK\r\nContent-Length: ", $lines * length($line), "\r\n\r\n", $line;
	for (2 .. $lines) {
		select undef, undef, undef, 0.1;
		print $client $line;
	}
	exit;
}
